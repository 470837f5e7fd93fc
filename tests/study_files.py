"""A small study on disk, and models that misbehave in it."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import numpy as np
from helpers import Wrapped, patterns, trained_net

STUDY = """
data = "data.npz"
eps = "12/255"
shard = 6
models = "net"
attacks = ["mim(steps=3)"]

[names]
net = "{net}"
other = "study_files.py:other"

[[grid]]
name = "White"
bands = ["none", "low(4)", "low(8)", "high(4)", "random(8)"]
defenses = ["none", "gaussian_noise(draws=2)"]

[[grid]]
name = "Auto"
attacks = "auto"
defenses = ["none", "bit_depth"]

[[grid]]
name = "Transfer"
models = ["net", "other"]
sources = ["other", ["net", "other"], "grey-box"]
defenses = ["none", "median"]
attacks = ["pgd(steps=3)"]
seeds = [0, 1]
"""


def write_study(folder, net="study_files.py:net"):
    x, y = patterns(20)
    folder.mkdir(exist_ok=True)
    np.savez(folder / "data.npz", x=x.numpy(), y=y.numpy())
    for name in ("study_files.py", "helpers.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    (folder / "study.toml").write_text(STUDY.format(net=net))
    return folder / "study.toml"


def net():
    return trained_net()


def other():
    return Wrapped(trained_net(), before=lambda x: x.flip(1) * 0.2 + x * 0.8).eval()


def mortal():
    """Kills the one worker that finds the file `armed`."""

    def before(x):
        if os.getpid() != int(Path("planner").read_text()):
            with contextlib.suppress(FileNotFoundError):
                Path("armed").unlink()
                os._exit(9)
        return x

    return Wrapped(trained_net(), before=before).eval()


def slow():
    """Also leaves a file for each process that loads it."""
    Path(f"loaded-{os.getpid()}").touch(exist_ok=False)
    return Wrapped(trained_net(), before=lambda x: time.sleep(0.004) or x).eval()
