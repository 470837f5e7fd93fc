"""What 0.1.0 wrote still opens, and what it computed is still computed."""

import json
from pathlib import Path

import pytest
import torch
from recorded_runs import RECORDED, RUNS, images

import bandprobe as bp

AUTOATTACK = json.loads(Path(__file__).with_name("autoattack.json").read_text())["runs"]


@pytest.mark.parametrize("name", RUNS)
def test_the_recorded_rows_are_reproduced(name):
    rows = RUNS[name]()
    for column, wanted in json.loads(RECORDED.read_text())[name].items():
        exact = isinstance(wanted[0], str | bool)
        assert rows[column] == (wanted if exact else pytest.approx(wanted, rel=1e-4, abs=1e-7)), column


@pytest.mark.parametrize("theirs", AUTOATTACK, ids=lambda run: f"{run['model']}-{run['norm']}")
def test_auto_breaks_every_image_that_autoattack_does(theirs):
    x, y = images(64)
    result = bp.evaluate(theirs["model"], (x.float(), y), bp.Threat(theirs["eps"], theirs["norm"]))
    robust = torch.tensor([int(letter) for letter in theirs["robust"]])
    assert (result.robust <= robust).all() and result.robust.sum() >= robust.sum() - 2
    assert not result.inconclusive
