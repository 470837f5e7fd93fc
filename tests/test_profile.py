import json

import numpy as np
import pandas
import pytest
import torch
from helpers import NET, generator
from scipy.fft import idctn
from torch import nn

import bandprobe as bp
from bandprobe.tasks.profiling.conclusion import Outcomes, conclusion
from bandprobe.tasks.profiling.spectra import sinusoid

SIDE = 16


def tuned_to(kept):
    """A two-class linear model that looks at these DCT coefficients only, and images that it gets right."""
    coefficients = torch.randn(SIDE, SIDE, generator=generator()).numpy() * kept
    weight = torch.tensor(idctn(coefficients, norm="ortho"), dtype=torch.float32).flatten()
    model = nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 1)).eval()
    model[1].weight.data, model[1].bias.data = weight[None], -0.5 * weight.sum()[None]
    x = 0.5 + 0.03 * torch.randn(80, 1, SIDE, SIDE, generator=generator(1))
    return model, (x, (model(x)[:, 0] > 0).long())


def shells():
    return np.maximum(*np.indices((SIDE, SIDE)))


@pytest.mark.parametrize(
    ("kept", "words"), [(shells() < 3, "low"), (shells() == SIDE - 1, "high")], ids=["low", "high"]
)
def test_it_finds_the_frequencies_that_a_model_looks_at(kept, words):
    found = bp.profile(*tuned_to(kept), sweep=True, steps=3)
    assert f"gives way most at {words} frequencies" in found.verdict
    (subject,) = found.summary["subjects"]
    assert 0.75 <= subject["no_band"][0] <= 1
    energy = np.array(subject["gradient_spectrum"][1])
    assert ((energy > 1e-6) == np.isin(np.arange(SIDE), shells()[kept])).all()
    errors = np.array(subject["heat_map"]["errors"])
    centre, rim = errors[7:10, 7:10].mean(), errors[[1, -2]].mean()
    assert (centre > rim + 0.1) if words == "low" else (rim > centre + 0.1)


@pytest.mark.parametrize(("ring", "words"), [(1, "low"), (3, "middle"), (7, "high")])
def test_the_spectrum_dips_at_the_one_ring_that_a_model_reads(ring, words):
    model, (x, y) = tuned_to(bp.build(f"equal_ring({ring}, 8)").mask(SIDE, SIDE).numpy())
    found = bp.profile(model, (x[:24], y[:24]), norm="l2")
    (subject,) = found.summary["subjects"]
    budgets = np.array([np.inf if each[0] is None else each[0] for each in subject["rings"]])
    wanted = np.median((model(x[:24]).abs() / model[1].weight.norm()).detach())
    assert budgets[ring - 1] == pytest.approx(wanted, rel=0.03) and (np.delete(budgets, ring - 1) > 10 * wanted).all()
    assert f"gives way most at {words} frequencies" in found.verdict
    kept = [subject["filtering"][key][place][0] for key, place in (("low_pass", 3), ("high_pass", 4))]
    assert (kept[0] == 1) == (ring == 1) and (kept[1] == 1) == (ring == 7)


def test_models_are_compared_on_the_same_images(tmp_path):
    """The second model's weights are a third of the first's at high frequencies, where the images have nothing."""
    whole, (x, _) = tuned_to(np.ones((SIDE, SIDE)))
    smooth, x = tuned_to(np.where(shells() < 8, 1, 1 / 3))[0], bp.build("low(8)")(x[:24])
    found = bp.profile({"A": whole, "B" * 200: smooth}, (x, (whole(x)[:, 0] > 0).long()), norm="l2", out=tmp_path)
    assert found.verdict.endswith("B needs 3 times the budget of A at high frequencies, and the same at low ones.")
    assert len(found.verdict) <= 180
    exported = pandas.read_csv(next(tmp_path.glob("exported/*robustness-spectrum.csv")))
    assert exported["A"][0] == pytest.approx(found.summary["subjects"][0]["rings"][0][0], abs=1e-6)


def test_a_defence_changes_the_spectrum_only_where_it_acts():
    model, (x, _) = tuned_to(np.ones((SIDE, SIDE)))
    x = bp.build("low(8)")(x[:24])
    found = bp.profile(model, (x, (model(x)[:, 0] > 0).long()), defenses="lowpass(8)", adaptive=False, norm="l2")
    assert "needs far more than the budget of the bare model at high frequencies, and the same at low" in found.verdict


def test_a_low_pass_defence_removes_high_attacks_and_does_nothing_against_low_ones():
    model, (x, _) = tuned_to(np.ones((SIDE, SIDE)))
    x = bp.build("lowpass(12)")(x)
    found = bp.profile(
        model, (x, (model(x)[:, 0] > 0).long()), eps=0.01, defenses="lowpass(12)", steps=3, adaptive=False
    )
    assert found.verdict.startswith("Against an attacker who ignores the defence")
    assert "does nothing against low ones" in found.verdict
    bare, defended = (each["bands"]["high"][2][0] for each in found.summary["subjects"])
    assert defended == 0 < bare


def test_few_images_support_no_claim():
    def outcomes(count, defense, low, high):
        success = {family: np.full(count, rate) for family, rate in (("low", low), ("mid", low), ("high", high))}
        return Outcomes("m", "m", defense, np.ones(count, bool), success)

    assert "no frequencies at which" in conclusion([outcomes(4, None, 1.0, 0.0)], "white-box")
    few, many = (conclusion([outcomes(n, None, 1.0, 1.0), outcomes(n, "d", 1.0, 0.0)], "grey-box") for n in (4, 60))
    assert "d has no clear effect on either" in few
    assert "d removes high-frequency attacks (100% success to 0%) and does nothing against low ones" in many


@pytest.mark.parametrize(("down", "across"), [(0, 0), (1, 3), (-4, 2), (6, 0), (6, 5)])
def test_a_sinusoid_has_unit_norm_and_one_frequency(down, across):
    spectrum = np.abs(np.fft.fft2(sinusoid(12, 10, down, across).numpy(), norm="ortho")) ** 2
    places = {(down % 12, across % 10), (-down % 12, -across % 10)}
    assert spectrum.sum() == pytest.approx(1) == sum(spectrum[place] for place in places)


def test_the_command_writes_a_page_and_resumes(cli, npz, tmp_path):
    command = ("profile", "--model", NET, "--data", npz, "--limit", 20, "--steps", 2, "--out", tmp_path / "out")
    status, printed, _ = cli(*command, "--eps", "8/255", "--defense", "median")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert status == 0 and summary["verdict"] in " ".join(printed.split())
    assert (tmp_path / "out/report.html").read_text().count('class="chart"') == 3
    # A full-budget L-inf attack with no band moves nearly every value by eps.
    assert summary["visibility"][0]["psnr"] == pytest.approx(20 * np.log10(255 / 8), abs=0.5)
    assert "0 of 34 cells to run" in cli(*command, "--eps", "8/255", "--defense", "median")[2]
    assert cli(*command, "--eps", "4/255")[0] == 2
