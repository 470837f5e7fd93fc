import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import patterns, save_folder, trained_net

from bandprobe.cli.main import main

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture
def net():
    """A small classifier that gets `data` right."""
    return trained_net()


@pytest.fixture
def data():
    return patterns(24)


@pytest.fixture
def folder(tmp_path):
    """`data` as class folders a to d."""
    return save_folder(tmp_path / "photos", *patterns(24), "abcd")


@pytest.fixture
def npz(tmp_path):
    x, y = patterns(64)
    np.savez(tmp_path / "data.npz", x=(x * 255).round().byte().permute(0, 2, 3, 1).numpy(), y=y.numpy())
    return tmp_path / "data.npz"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and returns its status, output and errors."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["bandprobe", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def real_data():
    path = Path(os.environ.get("BANDPROBE_TEST_DATA", "unset"))
    if not path.is_dir():
        pytest.skip("BANDPROBE_TEST_DATA does not name a folder of real images and third-party models")
    return path


@pytest.fixture(scope="session")
def reference(real_data):
    sys.path.insert(0, str(real_data))
    return importlib.import_module("reference_models")
