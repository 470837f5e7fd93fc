import functools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import linear_distances, linear_problem, patterns, trained_net
from latex_checks import LAYOUTS, complaints, needs_latex
from scipy.stats import binomtest
from study_files import other

import bandprobe as bp
from bandprobe.core.statistics import mean_test, paired_interval
from bandprobe.engine.shard import Shard
from bandprobe.report import study_tables
from bandprobe.report.study_conclusions import conclusions
from bandprobe.results import study_measures as measures
from bandprobe.results.standings import standings_of
from bandprobe.tasks.study.cells import Names
from bandprobe.tasks.study.sweeps import swept


def fade(images, share=0.5):
    return torch.lerp(images, images.mean((2, 3), keepdim=True), share)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    design = {
        "data": patterns(40), "eps": "2/255,12/255", "models": "net", "names": {"net": trained_net(), "Fade": fade},
        "defenses": ["none", {"sweep": "Fade", "share": [0.1, 0.5, 1.0]}], "checks": False,
        "sources": ["white-box", "grey-box"], "attacks": ["fgsm", "noise"],
    }  # fmt: skip
    return bp.run(design, tmp_path_factory.mktemp("study"))


def test_a_swept_option_reaches_the_users_defence(study):
    for share in (0.1, 1.0):
        alone = bp.evaluate(trained_net(), patterns(40), bp.Threat(12 / 255), attack="fgsm",
                            defense=functools.partial(fade, share=share), checks=False)  # fmt: skip
        rows = study.per_image(defense=f"Fade(share={share})", eps="12/255", source="white-box", attack="fgsm")
        assert rows["robust"].tolist() == alone.robust.tolist()
    assert study.cells()["clean_accuracy"].nunique() > 1


def test_each_defence_is_tested_by_its_worst_case_against_no_defence(study):
    worst = study.per_image().groupby(["defense", "eps", "id"])["robust"].min()
    standings = study.standings()
    tested = standings.dropna(subset="test.p")
    assert (len(standings), len(tested)) == (8, 6)
    for _, row in tested.iterrows():
        ours, theirs = worst[row["defense"], row["eps"]], worst["none", row["eps"]]
        higher, lower = int((ours > theirs).sum()), int((ours < theirs).sum())
        assert (row["value"], row["test.difference"]) == pytest.approx((ours.mean(), ours.mean() - theirs.mean()))
        assert row["test.p"] == pytest.approx(binomtest(higher, higher + lower).pvalue if higher + lower else 1)
    assert tested["test.adjusted_p"].min() == pytest.approx(6 * tested["test.p"].min())
    said = " ".join(study.conclusions["Results"])
    assert "Accuracy under attack is lower with Fade(share=1.0) than with no defence at eps 2/255" in said
    assert "not robustness figures" in said and said in " ".join(repr(study).split())


def test_curves_are_overlaid_by_defence_and_drawn_against_the_option(study):
    budget, option = (part.values["panels"][0] for part in study_tables.sections(study.summary)["Results"][:2])
    values = study.standings().set_index(["defense", "eps"])["value"]
    assert list(budget["lines"]) == ["no defence", "Fade(share=0.1)", "Fade(share=0.5)", "Fade(share=1.0)"]
    assert [point[:2] for point in sorted(budget["lines"]["no defence"])[1:]] == [
        [*each] for each in values["none"].items()
    ]
    assert option["axis"] == "share"
    expected = [[share, values[f"Fade(share={share})", 12 / 255]] for share in (0.1, 0.5, 1.0)]
    assert [point[:2] for point in option["lines"]["eps 12/255"]] == expected


@needs_latex
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_section_compiles(study, layout):
    if not (study.folder / "exported").exists():
        study.report(["tex"])
    assert complaints(study.folder / "exported/paper", layout, references=layout == "twocolumn") == []


def test_another_baseline_runs_no_cell_again(tmp_path, capsys):
    design = {"data": patterns(8), "eps": 0.05, "attacks": ["fgsm", "noise"], "models": ["net", "other"]}
    design["names"] = {"net": trained_net(), "other": other()}
    assert bp.run(design, tmp_path).standings().dropna(subset="test.p")["model"].tolist() == ["other"]
    tested = bp.run(design | {"baseline": "noise"}, tmp_path).standings().dropna(subset="test.p")
    assert tested[["model", "attack"]].to_numpy().tolist() == [["net", "fgsm"], ["other", "fgsm"]]
    assert "0 of 4 cells to run" in capsys.readouterr().err


def test_a_study_exports_its_kept_images(tmp_path):
    design = {"data": patterns(4), "eps": 0.05, "attacks": "fgsm", "models": "net", "keep_images": True}
    (folder,) = bp.run(design | {"names": {"net": trained_net()}}, tmp_path / "run").export(tmp_path / "png", eps=0.05)
    assert len(list(folder.rglob("*.png"))) == 4


def test_sweeps_are_written_out_as_specs():
    entries = [{"sweep": "a(x=1)", "y": [1, "2/255"], "z": "it's"}, ["b", {"sweep": "c", "n": np.arange(2).tolist()}]]
    assert swept(entries) == ['a(x=1, y=1, z="it\'s")', 'a(x=1, y=2/255, z="it\'s")', ["b", "c(n=0)"], ["b", "c(n=1)"]]
    names = Names({"Mine": "my (new) files/a.py:Blur(size=3, sigma=1)", "J": "jpeg", "median": "median(size=3)"})
    assert names.part("Mine(sigma=2)") == "my (new) files/a.py:Blur(size=3, sigma=2)"
    assert [names.part(each) for each in ("J(quality=9)", "median", "median(5)")] == [
        "jpeg(quality=9)", "median(size=3)", "median(5)",
    ]  # fmt: skip


def concluded(cells, digests=None, labelled=True, clean=None):
    """From (defence, source, per-image outcomes or None if it is unfinished, inconclusive) for each cell."""
    entries = []
    for defense, source, robust, doubtful in cells:
        labels = {"grid": "", "model": "m", "defense": defense, "source": source, "attack": "auto", "eps": 0.1}
        entry = {"labels": labels | {"norm": "linf", "band": "none", "targets": "none", "seed": 0}, "shard": None}
        entry["settings"] = {"setting": source, "includes_auto": source == "white-box", "data_content": ""}
        if robust is not None:
            ids = np.arange(len(robust))
            columns = {"robust": np.array(robust, float), "name": ids}
            columns["clean"] = np.full(len(ids), (clean or {}).get(defense, 1.0))
            findings = [bp.Finding("masking", "", inconclusive=True)] * doubtful
            entry["shard"] = Shard(
                columns | {"digest": ids if digests is None else digests}, labelled, findings=findings
            )
        entries.append(entry)
    standings = standings_of(entries, {"defense": "none"}, lambda entry: entry["shard"])
    return " ".join(conclusions(standings, {"defense": "none"}))


NOTHING, ALL = ("none", "white-box", [0] * 20, False), [1] * 20


def test_only_a_sound_search_lets_a_defence_be_called_more_robust():
    won = "Robust accuracy is higher with d than with no defence at eps 0.1 (100.0% against 0.0%, p < 0.001)."
    assert won in concluded([NOTHING, ("d", "white-box", ALL, False)])
    blind = concluded([NOTHING, ("d", "grey-box", ALL, False)])
    assert "Robust accuracy" not in blind and "No white-box search (auto) backs some figures for d" in blind
    for cells in (
        [("d", "grey-box", ALL, False), ("d", "white-box", [0] * 20, False)],
        [("d", "grey-box", ALL, False), ("d", "white-box", None, False)],
        [("d", "white-box", ALL, True)],
    ):
        assert "higher" not in concluded([NOTHING, *cells])
    assert "no labels" in concluded([NOTHING], labelled=False)
    assert "cannot tell" in concluded([NOTHING, ("d", "white-box", ALL, False)], digests=np.arange(20) % 2)


def test_a_random_defence_is_judged_by_its_mean_and_not_by_counting_images():
    base = ("none", "white-box", [1] * 140 + [0] * 60, False)
    assert "cannot tell" in concluded([base, ("d", "white-box", [0.9] * 140 + [1] * 12 + [0] * 48, False)])
    assert "is higher with d" in concluded([base, ("d", "white-box", [0.9] * 70 + [1] * 110 + [0] * 20, False)])


@pytest.mark.parametrize("count", [1, 2, 12])
@pytest.mark.parametrize("robust", [[0] * 20, ALL])
def test_the_largest_loss_of_clean_accuracy_is_always_stated(count, robust):
    clean = {f"d{number}": 0.95 for number in range(count - 1)} | {"last": 0.725}
    said = concluded([NOTHING, *((name, "white-box", robust, False) for name in clean)], clean=clean)
    assert "72.5% against 100.0%" in said


def test_pooled_cells_are_compared_by_their_means(study):
    found = study.compare({"defense": "Fade(share=1.0)"}, {"defense": "none"}, rate="accuracy")
    means = study.per_image().groupby(["defense", "id"])["robust"].mean()
    pair = means["none"].to_numpy(), means["Fade(share=1.0)"].to_numpy()
    assert (found.p, *found.interval) == pytest.approx((mean_test(*pair), *paired_interval(*pair)), rel=1e-4, abs=0)
    assert found.p != found.p_sign == pytest.approx(binomtest(found.wins, found.wins + found.losses).pvalue)


def test_equal_defences_raise_few_false_alarms(monkeypatch):
    monkeypatch.setattr(measures, "paired_interval", lambda *_: (0, 0))  # slow, and it has no say
    generator = np.random.default_rng(0)
    alarms = 0
    for _ in range(400):
        cells = [(name, "white-box", generator.random(100) < 0.5, False) for name in ("none", *"abcdefgh")]
        alarms += " than with " in concluded(cells)
    assert alarms <= 0.05 * 400


@pytest.fixture(scope="module")
def distances(tmp_path_factory):
    model, x, y = linear_problem(24, classes=3)
    design = {
        "data": (x.float(), y), "models": "linear", "norm": "l2", "names": {"linear": model.float(), "Fade": fade},
        "defenses": ["none", {"sweep": "Fade", "share": [0.0, 0.5]}],
        "grid": [
            {"name": "Distances"},
            {"name": "Both", "eps": ["none", 0.05], "defenses": "none", "bands": ["low(3)", "low(5)"]},
        ],
    }  # fmt: skip
    return bp.run(design, tmp_path_factory.mktemp("distances")), linear_distances(model, x.float(), y, "l2").numpy()


def test_a_study_with_no_eps_finds_the_distances_of_the_closed_form(distances):
    study, exact = distances
    assert study.per_image(grid="Distances", defense="none")["distance"].tolist() == pytest.approx(exact, rel=0.02)
    cells = pd.read_csv(study.folder / "cells.csv")
    assert cells["median_distance"][0] == pytest.approx(np.median(exact), rel=0.02)
    assert (
        cells["eps"].isna().tolist()
        == cells["robust_accuracy"].isna().tolist()
        == cells["median_distance"].notna().tolist()
    )
    lines = study_tables.sections(study.summary)["Distances"][0].values["panels"][0]["lines"]
    assert len(lines) == 3
    assert all(abs(rate - (exact > eps).mean()) <= 2 / 24 for eps, rate, *_ in lines["no defence"])


def test_distances_are_tested_against_the_baseline(distances):
    """The model's weights sum to 0, so halving the contrast halves margin and slope alike: no distance changes."""
    study, _ = distances
    assert "cannot tell Fade(share=0.0) or Fade(share=0.5) from no defence by median distance" in repr(study).replace(
        "\n", " "
    )
    assert "Median distance is lower with low(5) than with low(3) in L2" in " ".join(study.conclusions["Both"])
    test = study.compare({"band": "low(3)"}, {"band": "low(5)"}, eps="none")
    assert (test.rate, test.losses) == ("median distance", 0) and test.first > test.second
    assert test.p == pytest.approx(binomtest(test.wins, test.wins).pvalue)
    with pytest.raises(bp.InputError, match="Select one eps"):
        study.compare({"band": "low(3)"}, {"band": "low(5)"})
    with pytest.raises(bp.InputError, match="by 'accuracy'"):
        study.compare({"band": "low(3)"}, {"band": "low(5)"}, eps="none", rate="accuracy")


def test_a_model_gains_no_distance_by_getting_its_nearest_images_wrong():
    all_right, most_wrong, rows = np.arange(1.0, 21), np.where(np.arange(20) < 15, 0, np.inf), np.arange(20)
    assert measures.estimate(most_wrong, rows, "distance", "l2")["value"] == 0
    assert measures.tested(most_wrong, all_right, rows, "distance")["lower"] == 15
    assert measures.tested(most_wrong, most_wrong * 1.005, rows, "distance")["p"] == 1


@needs_latex
def test_a_study_of_distances_compiles(distances):
    distances[0].report(["tex", "csv"])
    assert complaints(distances[0].folder / "exported/paper", "twocolumn", references=False) == []
