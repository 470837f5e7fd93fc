import copy
import html
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, patterns, trained_net
from recorded_runs import RELEASED
from scipy import stats

import bandprobe as bp
from bandprobe.report import comparison_tables

DATA, THREAT = patterns(80), bp.Threat(0.02)


def biased():
    """It takes class 2 for class 1."""
    return Wrapped(
        trained_net(),
        after=lambda logits: torch.stack([logits[:, 0], logits[:, 1:3].amax(1), logits[:, 2] - 1, logits[:, 3]], 1),
    )


def codes(change):
    return {each.code for each in change.findings}


@pytest.fixture(scope="module")
def runs():
    return [bp.evaluate(model, DATA, [bp.Threat(0.01), THREAT]) for model in (trained_net(), biased())]


def edited(result, **summary):
    result = copy.copy(result)
    result.summary = copy.deepcopy(result.summary) | summary
    return result


def test_the_figures_are_those_of_the_rows(runs):
    change, (first, second) = bp.compare(*runs), (each.robust for each in runs)
    gained, lost = int((second > first).sum()), int((second < first).sum())
    assert change.difference == pytest.approx(runs[1].robust_accuracy - runs[0].robust_accuracy)
    assert change.p == change.p_mean == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    assert change.interval[0] < change.difference < change.interval[1] < 0 and change.outcome == "worse"
    assert (change.classes[0]["label"], change.classes[0]["lost"]) == (2, lost) and change.images_needed is None
    assert change.per_image()["change"] == (second - first).tolist()
    back = bp.compare(*runs[::-1])
    assert (back.outcome, back.p, back.interval) == ("better", change.p, (-change.interval[1], -change.interval[0]))
    assert bp.compare(*runs, eps=0.01).difference == pytest.approx(runs[1].curve[0][1] - runs[0].curve[0][1])


def test_images_are_known_by_content_and_counted_once(runs):
    order = torch.cat([torch.arange(80).flip(0), torch.arange(40)])
    change = bp.compare(runs[0], bp.evaluate(biased(), (DATA[0][order], DATA[1][order]), THREAT))
    assert change.per_image()["change"] == bp.compare(*runs).per_image()["change"] and "repeated_images" in codes(
        change
    )


def test_repeats_do_not_lift_an_interval_above_that_of_the_distinct_images():
    once = bp.evaluate(biased(), DATA, [bp.Threat(0.01), THREAT], attack="fgsm", checks=False)
    order = torch.cat([torch.arange(80), *[once.robust.nonzero()[:, 0]] * 3])
    padded = bp.evaluate(biased(), (DATA[0][order], DATA[1][order]), [bp.Threat(0.01), THREAT], attack="fgsm")
    assert padded.robust_accuracy == pytest.approx(float(once.robust[order].mean())) != once.robust_accuracy
    assert padded.interval[0] == once.interval[0] and padded.interval[1] > padded.robust_accuracy
    assert f"80 distinct images, the figure is {once.robust_accuracy:.1%}" in " ".join(padded.warnings)

    def lower_ends(run):
        classes = sorted(run.summary["weak_spots"]["classes"], key=lambda each: each["label"])
        return [each["interval"][0] for each in (*run.summary["curve"], *classes)]

    assert lower_ends(padded) == lower_ends(once)


def test_models_that_frame_the_same_files_differently_are_compared(net, folder):
    first, second = (bp.evaluate(net, bp.load_data(folder, size=size), THREAT, attack="fgsm") for size in (12, 15))
    assert {"other_framing", "not_robustness"} <= codes(bp.compare(first, second))


@pytest.mark.parametrize(
    ("data", "threat", "message"),
    [
        (patterns(80, 1), THREAT, "have 80 and 80, and share 0"), ((DATA[0][:30], DATA[1][:30]), THREAT, "share 30"),
        ((DATA[0], DATA[1].index_fill(0, torch.tensor([0]), 1)), THREAT, "label 1 of them differently"),
        (DATA[0], THREAT, "has none"), (DATA, bp.Threat(0.03), "share no budget"),
        (DATA, bp.Threat(0.02, "l2"), "different threats"), (DATA, bp.Threat(0.02, band="low(4)"), "different threats"),
    ],
)  # fmt: skip
def test_other_images_labels_and_threats_are_refused(data, threat, message, runs, net):
    with pytest.raises(bp.InputError, match=message):
        bp.compare(runs[0], bp.evaluate(net, data, threat, attack="fgsm"))


def test_other_things_are_refused(runs, net, tmp_path):
    corrupted = bp.corruptions(net, DATA, corruption="contrast", spectrum=False)
    for other, message in [(tmp_path, "no finished run"), (3, "is a int"), (corrupted, "one kind")]:
        with pytest.raises(bp.InputError, match=message):
            bp.compare(runs[0], other)
    with pytest.raises(bp.InputError, match=r"no budget of 0\.015"):
        bp.compare(*runs, eps=0.015)


def test_a_damaged_folder_is_refused(net, data, tmp_path):
    result = bp.corruptions(net, data, corruption="contrast", spectrum=False)
    cut, bare = result.save(tmp_path / "cut"), shutil.copytree(tmp_path / "cut", tmp_path / "bare")
    np.savez(cut / "rows.npz", **{name: column[:5] for name, column in result.columns.items()})
    (bare / "summary.json").write_text(json.dumps({"format": 2, "kind": "corruptions"}))
    for folder in (cut, bare):
        with pytest.raises(bp.InputError, match="whole run"):
            bp.compare(folder, result)


def test_too_few_images_say_how_many_would_do():
    data = DATA[0][:12], DATA[1][:12]
    change = bp.compare(*(bp.evaluate(model, data, THREAT, checks=False) for model in (trained_net(), biased())))
    assert change.difference < 0 and change.outcome == "undecided" and change.failure(0) is None
    assert 12 < change.images_needed < 200 and f"about {change.images_needed} images" in change.verdict


def test_the_gate(runs, tmp_path, cli):
    old, new = (run.save(tmp_path / name) for run, name in zip(runs, ("old", "new"), strict=True))
    drop = 100 * max(ours[1] - theirs[1] for ours, theirs in zip(runs[0].curve, runs[1].curve, strict=True))
    wanted = {(old, new, drop - 0.1): 3, (old, new, drop): 0, (new, old, 0): 0, (old, old, 0): 0, (old, new, "nan"): 2}
    assert {key: cli("compare", *key[:2], "--fail-if-worse", key[2])[0] for key in wanted} == wanted
    assert cli("compare", old, new)[0] == 0
    assert "cannot rule out" in cli("compare", old, old, "--fail-if-worse", 1)[2]
    status, _, errors = cli("compare", old, new, "--out", old, "--overwrite")
    assert status == 2 and "reads" in errors and bp.load_result(old).per_image() == runs[0].per_image()


def test_an_inconclusive_or_more_weakly_attacked_run_cannot_pass(runs, net):
    doubtful = edited(runs[0], inconclusive=True)
    for pair in [(runs[1], doubtful), (doubtful, runs[0]), (runs[0], bp.evaluate(net, DATA, THREAT, attack="noise"))]:
        change = bp.compare(*pair)
        assert change.verdict.startswith("Inconclusive") and "inconclusive" in change.failure(100)
        assert (change.outcome, change.images_needed) == ("inconclusive", None)
    with pytest.raises(bp.InputError, match="real labels"):
        bp.compare(*[bp.evaluate(net, DATA[0], THREAT, attack="fgsm")] * 2).failure(1)


def test_a_budget_that_leaves_nothing_does_not_hide_a_loss(runs):
    pair = [bp.evaluate(model, DATA, [THREAT, bp.Threat(0.5)]) for model in (trained_net(), biased())]
    change = bp.compare(*pair)
    assert {"both_at_zero", "worse_in_part"} <= codes(change)
    drop = -100 * bp.compare(*runs).difference
    assert f"by {drop:.1f} points at eps 0.02" in change.failure(2) and change.failure(drop + 0.1) is None
    assert change.verdict.startswith("The second run is worse at eps 0.02.")
    assert bp.compare(*pair[::-1]).failure(0) is None
    alone = bp.compare(*pair, eps=0.5)
    assert alone.failure(2) is None and "no drop could show" in alone.doubt(2)


def test_the_gate_on_distances_looks_beyond_the_median(net):
    run = bp.evaluate(net, DATA, bp.Threat(), attack="shortest")

    def having(distance):
        result = edited(run)
        result.columns = run.columns | {"distance": distance.astype(np.float32)}
        return result

    spread = np.arange(1, 81) / 1000
    for worse in (np.where(spread < 0.03, spread / 100, spread), np.minimum(spread, 0.05)):
        change = bp.compare(having(spread), having(worse))
        assert change.difference == 0 and change.failure(2)
        assert bp.compare(having(worse), having(spread)).failure(0) is None


def test_sources_and_targets_of_one_name_are_told_apart(net):
    def source(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(DATA[0][0].numel(), 4))

    for name, make in (("source", source), ("targets", lambda step: (DATA[1] + step) % 4)):
        first, same, other = (
            bp.evaluate(net, DATA, THREAT, attack="fgsm", checks=False, **{name: make(each)}) for each in (1, 1, 2)
        )
        assert bp.compare(first, same).outcome == "undecided"
        change = bp.compare(first, other)
        assert change.outcome == "inconclusive" and f"differ in {name}" in change.warnings[0]


def test_a_band_that_is_strict_in_one_run_names_the_option(net):
    pair = [
        bp.evaluate(net, DATA, bp.Threat(0.02, band="low(4)", strict=each), attack="fgsm") for each in (False, True)
    ]
    with pytest.raises(bp.InputError, match=r"Only the second .* --no-strict"):
        bp.compare(*pair)


def test_the_table_names_a_band_with_two_options_in_full(net):
    run = bp.evaluate(net, DATA, bp.Threat(0.02, band="ring(2, 6)"), attack="fgsm")
    assert comparison_tables.figures(bp.compare(run, run).summary).rows[0][0].endswith("band ring(2, 6)")


def test_a_comparison_replaces_only_a_comparison(runs, tmp_path):
    kept = runs[0].save(tmp_path / "kept")
    for overwrite in (False, True):
        with pytest.raises(bp.InputError, match="never replaces"):
            bp.compare(*runs, out=kept, overwrite=overwrite)
    assert bp.load_result(kept).per_image() == runs[0].per_image()
    for pair in (runs, runs[::-1]):
        bp.compare(*pair, out=tmp_path / "change", overwrite=True)
    assert bp.load_result(tmp_path / "change").outcome == "better"


def test_a_damaged_figure_is_named(runs, tmp_path):
    for result, key in ((runs[0], "robust_accuracy"), (bp.compare(*runs), "difference")):
        path = result.save(tmp_path / key) / "summary.json"
        whole = json.loads(path.read_text())
        damaged = [(whole | {key: each}, f"{key} is {each!r}") for each in (np.nan, np.inf, None, "nan")]
        damaged += [({name: each for name, each in whole.items() if name != key}, f"{key} is missing")]
        damaged += [(whole | {"interval": [0, each]}, f"interval.1 is {each}") for each in (np.nan, None)]
        for summary, message in damaged:
            path.write_text(json.dumps(summary))
            with pytest.raises(bp.InputError, match=message):
                bp.load_result(path.parent)


@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_distances_are_compared_at_their_median_or_at_any_budget(norm, runs, tmp_path):
    first, second = (
        bp.evaluate(model, DATA, bp.Threat(norm=norm), attack="shortest") for model in (trained_net(), biased())
    )
    change, both = bp.compare(first, second, out=tmp_path), torch.cat([first.distance, second.distance])
    eps = both[(both > 0) & both.isfinite()].median().item()
    assert (
        change.summary["eps"] == eps and change.summary["distances"]["lost"] == (second.distance < first.distance).sum()
    )
    assert change.difference == pytest.approx(second.accuracy_at(eps) - first.accuracy_at(eps)) and change.failure(1)
    if norm == "linf":
        assert bp.compare(first, second, eps="2/255").summary["first"] == first.accuracy_at("2/255")
        mixed = bp.compare(runs[0], second)
        assert mixed.difference == pytest.approx(second.accuracy_at(0.02) - runs[0].robust_accuracy)


def test_corruptions_are_compared_on_what_both_tried(net):
    first = bp.corruptions(
        net, DATA, corruption=["gaussian_noise", "fog", "contrast"], severities=[1, 2, 3], spectrum=False
    )
    second = bp.corruptions(biased(), DATA, corruption=["fog", "contrast"], severities=[2, 3, 4], spectrum=False)
    means = [
        np.mean([run.accuracies[name][level] for name in ("fog", "contrast") for level in (2, 3)])
        for run in (first, second)
    ]
    change = bp.compare(first, second)
    assert change.difference == pytest.approx(means[1] - means[0]) and change.failure(1)
    assert "shared_corruptions" in codes(change)


def test_the_folder_holds_it_all_and_names_stay_text(runs, tmp_path, cli):
    change = bp.compare(*runs, names=["<b>old", "=new"], out=tmp_path)
    page, loaded = (tmp_path / "report.html").read_text(), bp.load_result(tmp_path)
    assert change.verdict in html.unescape(page) and "<b>old" not in page
    assert (loaded.interval, loaded.per_image(), repr(loaded)) == (change.interval, change.per_image(), repr(change))
    assert pd.read_csv(tmp_path / "classes.csv")["lost"].sum() == change.summary["lost"]
    assert cli("report", tmp_path, "--save", "tex")[0] == 0
    with pytest.raises(bp.InputError, match="different run"):
        bp.compare(*runs[::-1], out=tmp_path)


def test_a_released_run_is_matched_by_its_record_or_says_why_not(tmp_path):
    old = shutil.copytree(RELEASED / "targeted", tmp_path / "old")
    model, threat = "builtin:cifar10-pgd", bp.Threat(json.loads((old / "summary.json").read_text())["settings"]["eps"])
    same, other = (
        bp.evaluate(model, bp.load_data(RELEASED / "images.npz", limit=limit), threat, attack="fgsm")
        for limit in (16, 15)
    )
    change = bp.compare(old, same, out=tmp_path / "change")
    assert change.difference == pytest.approx(same.robust_accuracy - bp.load_result(old).robust_accuracy)
    assert {"matched_by_record", "other_release"} <= codes(change)
    assert bp.compare(*[RELEASED / "evaluation"] * 2).p == 1
    with pytest.raises(bp.InputError, match="format 1"):
        bp.compare(old, other)
