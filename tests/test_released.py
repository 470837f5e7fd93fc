"""What 0.1.0 wrote still opens, and what it computed is still computed."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from recorded_runs import RECORDED, RELEASED, RUNS, images

import bandprobe as bp
from bandprobe.networks.weights import load_tensors
from bandprobe.tasks.training import loop

AUTOATTACK = json.loads(Path(__file__).with_name("autoattack.json").read_text())["runs"]


@pytest.mark.parametrize("name", RUNS)
def test_the_recorded_rows_are_reproduced(name):
    rows, recorded = RUNS[name](), json.loads(RECORDED.read_text())[name]
    if name.startswith("auto"):  # its search may change, but only to find more
        assert all(min(np.subtract(recorded[key], rows[key])) >= 0 for key in rows if key.startswith("robust"))
        recorded = {
            key: recorded[key] for key in ("label", "clean_prediction", "clean", "oblivious") if key in recorded
        }
    for column, wanted in recorded.items():
        exact = isinstance(wanted[0], str | bool)
        assert rows[column] == (wanted if exact else pytest.approx(wanted, rel=1e-4, abs=1e-7)), column


@pytest.mark.parametrize("theirs", AUTOATTACK, ids=lambda run: f"{run['model']}-{run['norm']}")
def test_auto_breaks_every_image_that_autoattack_does(theirs):
    x, y = images(64)
    result = bp.evaluate(theirs["model"], (x.float(), y), bp.Threat(theirs["eps"], theirs["norm"]))
    robust = torch.tensor([int(letter) for letter in theirs["robust"]])
    assert (result.robust <= robust).all() and result.robust.sum() >= robust.sum() - 2
    assert not result.inconclusive


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def stored(name):
    return json.loads((RELEASED / name / "summary.json").read_text())


@pytest.mark.parametrize("name", ["evaluation", "targeted", "detection", "profile", "study"])
def test_every_released_folder_reports_its_figures(name, released, cli):
    assert cli("report", name, "--save", "csv")[0] == cli("report", name, "--save", "csv")[0] == 0
    before, page = stored(name), html.unescape(Path(name, "report.html").read_text())
    now = json.loads(Path(name, "summary.json").read_text())
    assert before.get("verdict", before.get("title")) in page
    assert {key: now[key] for key in before.keys() - {"format"}} == {
        key: before[key] for key in before.keys() - {"format"}
    }


@pytest.mark.parametrize("name", ["evaluation", "targeted"])
def test_a_released_evaluation_loads_whole_and_can_be_saved_again(name, released):
    result, table = (
        bp.load_result(name),
        pd.read_csv(f"{name}/per_image.csv", keep_default_na=False, dtype={"name": str}),
    )
    assert (result.robust_accuracy, result.verdict) == (stored(name)["robust_accuracy"], stored(name)["verdict"])
    pd.testing.assert_frame_equal(pd.DataFrame(result.per_image()), table)
    result.save(name)
    assert bp.load_result(result.save("copy")).per_image() == bp.load_result(name).per_image() == result.per_image()


def test_a_released_study_profile_and_detector_open(released):
    for name in ("study", "profile"):
        table = pd.read_csv(f"{name}/per_image.csv", keep_default_na=False, dtype={"name": str})
        pd.testing.assert_frame_equal(bp.load_study(name).per_image(), table, check_dtype=False)
    study = bp.load_study("study")
    assert study.adversarial(band="none", defense="none", source="white-box").shape == (16, 3, 32, 32)
    assert study.compare({"band": "low(8)"}, {"band": "none"}).losses > 0
    found = bp.load_result("detection")
    assert found.missed == stored("detection")["missed"]
    assert found.detector.threshold == stored("detection")["threshold"]


def test_a_released_study_runs_again_and_keeps_its_rows(released):
    before = bp.load_study("study").per_image()
    assert bp.run("study.toml", "study").per_image()["robust"].equals(before["robust"])


def test_a_released_evaluation_is_replaced_only_on_request_and_without_the_users_files(released, cli):
    words = "evaluate", "--model", "builtin:cifar10-pgd", "--data", "images.npz", "--limit", 4, "--eps", "1/255"
    Path("evaluation/adversarial/000001_mine.png").write_text("mine")
    status, _, errors = cli(*words, "--out", "evaluation")
    assert status == 2 and "load_result" in errors
    assert cli(*words, "--out", "evaluation", "--overwrite")[0] == 0
    assert [path.name for path in Path("evaluation/adversarial").iterdir()] == ["000001_mine.png"]


def test_released_weights_are_kept_and_the_interrupted_training_resumes(released, monkeypatch, capsys):
    options, before = {"batch_size": 16}, bp.load_model("trained").state_dict()
    after = bp.load_model(bp.train("standard(width=4)", "images.npz", "trained", epochs=2, **options)).state_dict()
    assert all(torch.equal(before[name], after[name]) for name in before) and "Epoch" not in capsys.readouterr().err

    step, saved, save = load_tensors(Path("interrupted/checkpoint.safetensors"))[1]["step"], [], loop._save

    def save_and_stop(*arguments):
        save(*arguments)
        saved.append(arguments[-1])
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_save", save_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            bp.train("standard(width=4)", "images.npz", "interrupted", epochs=4000, **options)
    assert saved == [step + 1, step + 2]
