import json

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import NET, patterns, trained_net

import bandprobe as bp
from bandprobe.core.registry import components
from bandprobe.engine.detection import ADAPTIVE

pytestmark = pytest.mark.filterwarnings("ignore:The model is far from linear")


def detector_named(name):
    options = {"confidence": {}, "pixelcnn": {"any_size": True}}.get(name, {"pool": patterns(40, 9), "draws": 4})
    return components("detector")[name](**options)


@pytest.mark.parametrize("name", components("detector"))
def test_a_detector_holds_its_rate_and_is_saved_whole(name, net, tmp_path):
    detector, x = detector_named(name).calibrate(net, patterns(400, 1), 0.1), patterns(400, 2)[0]
    assert 0.04 < detector(x).float().mean() < 0.17
    detector.save(tmp_path)
    loaded = bp.load_detector(tmp_path, net)
    assert loaded.threshold == detector.threshold and torch.equal(loaded.score(x, seed=1), detector.score(x, seed=1))


def test_a_detector_refuses_to_guess(net, data, tmp_path):
    detector = bp.build("confidence")
    with pytest.raises(bp.InputError, match="calibrate"):
        detector.flag(data[0])
    with pytest.raises(bp.InputError, match="at least 99 clean images"):
        detector.calibrate(net, data, 0.01)
    detector.calibrate(net, data).save(tmp_path)
    for spoilt in (data[0] * 255, data[0] * torch.nan):
        with pytest.raises(bp.InputError):
            detector.flag(spoilt)
    with pytest.raises(bp.InputError, match="other weights"):
        bp.load_detector(tmp_path, trained_net(3))


def test_the_auc_is_scipys_and_knowing_the_detector_pays(net):
    found = bp.detect(net, patterns(120), "confidence", bp.Threat(0.05), attacks=["fgsm"])
    clean, attacked = found.columns["clean/score"], found.columns["fgsm/score"]
    assert found.auc["fgsm"] == pytest.approx(scipy.stats.mannwhitneyu(attacked, clean).statistic / 60**2)
    missed = {each["name"]: each["missed"] for each in found.summary["attacks"]}
    assert found.missed == missed[ADAPTIVE] >= missed["fgsm"] > missed["noise"]


def test_the_joint_loss_slips_under_a_likelihood_detector(net):
    found = bp.detect(net, patterns(40), detector_named("pixelcnn"), bp.Threat(0.15), attacks=["fgsm"])
    assert found.auc["fgsm"] > 0.9 and found.missed > found.summary["attacks"][1]["missed"] + 0.3


def test_the_parts_of_the_condition_add_up_to_the_gap(net):
    detector = components("detector")["mi_pl"](pool=patterns(4, 9), draws=1)  # one image per class, so no chance
    columns = bp.detect(net, patterns(40), detector, bp.Threat(0.05), attacks=["fgsm"]).columns
    total = sum(columns[f"fgsm/predicted {part}"] for part in ("mixing", "input_transfer", "perturbation_shrinkage"))
    np.testing.assert_allclose(total, -columns["fgsm/score"], atol=1e-5)


def test_the_command(cli, npz, tmp_path, net):
    status, out, _ = cli(
        "detect",
        "--model",
        NET,
        "--data",
        npz,
        "--detector",
        f"mi_ol('{npz}', draws=2)",
        "--eps",
        "0.1",
        "--out",
        tmp_path / "d",
    )
    summary = json.loads((tmp_path / "d/summary.json").read_text())
    assert status == 0 and out.startswith("At 5% false positives")
    assert "Perturbation shrinkage" in (tmp_path / "d/report.html").read_text()
    assert bp.load_detector(tmp_path / "d", net).threshold == summary["threshold"]
