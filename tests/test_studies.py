import errno
import functools
import importlib
import json
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, patterns, trained_net
from scipy.stats import binomtest
from study_files import other, write_study

import bandprobe as bp
from bandprobe.core.folders import claimed_folder
from bandprobe.core.statistics import paired_test

EPS = 12 / 255


def design(**changes):
    names = {"net": trained_net(), "other": other(), **changes.pop("names", {})}
    return {"data": patterns(20), "eps": EPS, "models": "net", "attacks": "mim(steps=3)", "names": names, **changes}


class Counted(Wrapped):
    calls = Counter()  # noqa: RUF012 - shared with the attacker's copy

    def forward(self, x):
        self.calls["gradients" if x.requires_grad else "images"] += len(x)
        return super().forward(x)


def calls_of(study, out, **options):
    Counted.calls.clear()
    bp.run(study, out, **options)
    return Counted.calls.copy()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    return bp.run(write_study(root), root / "out")


def test_each_cell_has_the_rows_of_evaluate(finished):
    net, data = trained_net(), patterns(20)
    cases = [
        ({"grid": "White", "band": "low(8)", "defense": "none"}, "low(8)", {"attack": "mim(steps=3)"}),
        ({"grid": "White", "band": "none", "defense": "gaussian_noise(draws=2)"}, None,
         {"attack": "mim(steps=3)", "defense": "gaussian_noise(draws=2)"}),
        ({"grid": "Auto", "defense": "bit_depth"}, None, {"defense": "bit_depth"}),
        ({"model": "net", "source": "net + other", "defense": "median", "seed": 1}, None,
         {"attack": "pgd(steps=3)", "defense": "median", "source": [net, other()], "seed": 1}),
        ({"model": "net", "source": "grey-box", "defense": "median", "seed": 0}, None,
         {"attack": "pgd(steps=3)", "defense": "median", "adaptive": False}),
    ]  # fmt: skip
    for labels, band, options in cases:
        rows, alone = finished.per_image(**labels), bp.evaluate(net, data, bp.Threat(EPS, band=band), **options)
        assert 0 < alone.robust_accuracy < 1
        assert rows["robust"].tolist() == alone.robust.tolist(), labels
        assert rows["distance"].tolist() == pytest.approx(alone.per_image()["distance"], abs=1e-6)


def test_the_files_hold_what_the_frames_do(finished):
    for name, frame in (("per_image", finished.per_image()), ("cells", finished.cells())):
        saved = pd.read_csv(finished.folder / f"{name}.csv", keep_default_na=False, dtype={"name": str})
        pd.testing.assert_frame_equal(saved, frame, check_dtype=False)
    assert len(finished.per_image()) == 20 * len(finished.cells()) == 20 * (10 + 2 + 24)


def test_seeds_are_averaged_and_bands_are_compared_on_the_same_images(finished):
    labels = {"model": "net", "source": "other", "defense": "none"}
    (row,) = (row for row in finished.summary["rows"] if labels.items() <= row.items())
    assert row["robust_accuracy"] == pytest.approx(finished.per_image(**labels)["robust"].mean())
    assert (len(row["seeds"]), row["images"]) == (2, 20)

    test = finished.compare({"band": "high(4)"}, {"band": "none"}, grid="White", defense="none")
    assert repr(test).startswith(f"Attack success is {test.first:.1%} for band high(4), and {test.second:.1%} for")
    turned = finished.compare({"band": "high(4)"}, {"band": "none"}, rate="accuracy", grid="White", defense="none")
    assert (turned.rate, turned.wins, turned.p) == ("accuracy under attack", test.losses, test.p)
    assert turned.first == pytest.approx(1 - test.first)
    high, free = (finished.per_image(grid="White", defense="none", band=each)["robust"] for each in ("high(4)", "none"))
    assert test.losses == (high > free).sum() > 0
    assert test.first == pytest.approx(1 - high.mean())
    assert finished.compare({"band": "high(4)"}, {"band": "none"}, defense="none") == test  # no other grid has both


@pytest.mark.parametrize("seed", range(5))
def test_the_paired_test_is_scipys_sign_test(seed):
    first, second = (np.random.default_rng(seed).random((2, 40)) < [[0.6], [0.4]]).astype(float)
    test = paired_test(first, second)
    assert test.p == pytest.approx(binomtest(test.wins, test.wins + test.losses).pvalue)
    assert paired_test(first, first).p == 1


def test_bands_share_the_clean_gradient_and_targets_share_the_images(tmp_path):
    names = {"counted": Counted(trained_net()).eval()}
    one = design(names=names, models="counted", attacks="fgsm", bands="low(2)", checks=False)
    many = {**one, "bands": [f"low({n})" for n in range(2, 9)]}
    first, second = calls_of(one, tmp_path / "a"), calls_of(many, tmp_path / "b")
    assert first["gradients"] == second["gradients"]
    assert second["images"] - first["images"] <= 6 * 20  # one verdict per band, and no more clean predictions

    one = design(names=names, sources="counted")
    many = {**one, "models": ["net", "other"], "defenses": ["none", "median", "jpeg"]}
    assert calls_of(one, tmp_path / "c")["gradients"] == calls_of(many, tmp_path / "d")["gradients"]


def test_adding_a_cell_runs_only_that_cell(tmp_path):
    study = design(names={"counted": Counted(trained_net()).eval()}, models="counted", bands=["low(4)"])
    assert calls_of(study, tmp_path)["gradients"] >= 20
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "store/cells").rglob("*.npz")}
    assert calls_of(study, tmp_path)["gradients"] == 0
    both = bp.run({**study, "bands": ["high(4)", "low(4)"]}, tmp_path)
    assert len(both.cells()) == 2
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.mark.parametrize("keep", [False, True])
def test_a_target_that_is_added_later_gets_the_same_images(tmp_path, keep):
    study = design(names={"counted": Counted(trained_net()).eval()}, sources="counted", attacks="pgd(steps=3)")
    study |= {"keep_images": keep, "shard": 8}
    wider = {**study, "defenses": ["none", "median"]}
    bp.run(study, tmp_path / "later")
    assert (calls_of(wider, tmp_path / "later")["gradients"] < 20) == keep
    later = bp.load_study(tmp_path / "later")
    assert later.per_image().equals(bp.run(wider, tmp_path / "at once").per_image())
    if keep:
        right = trained_net()(later.adversarial(defense="none")).argmax(1) == patterns(20)[1]
        rows = later.per_image(defense="none")
        assert (right.numpy() * rows["clean"]).tolist() == rows["robust"].tolist()
    else:
        assert not (tmp_path / "later/store/images").exists()


def test_changed_weights_data_or_settings_never_reuse_a_result(tmp_path):
    net, (x, y), shift = trained_net(), patterns(20), [0.0]
    study = design(names={"net": lambda images: net(images + shift[0])}, checks=False)

    def is_fresh(changed):
        return (
            bp.run(changed, tmp_path / "old")
            .per_image()
            .equals(bp.run(changed, tmp_path / "new", overwrite=True).per_image())
        )

    before = bp.run(study, tmp_path / "old").per_image()
    net[-1].bias.data[0] += 3
    assert is_fresh(study)
    assert not bp.load_study(tmp_path / "old").per_image().equals(before)
    shift[0] = 0.1
    assert is_fresh(study)
    assert is_fresh({**study, "data": (torch.cat([x[:-1], 1 - x[-1:]]), y)})
    assert is_fresh({**study, "data": (x, y.roll(1))})
    assert is_fresh({**study, "names": {**study["names"], "A": "fgsm"}, "attacks": "A"})
    assert is_fresh({**study, "names": {**study["names"], "A": "noise"}, "attacks": "A"})


class Gate(torch.nn.Module):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def forward(self, x):
        return gated(self.level, x)


def gated(level, x):
    """Leaves the first images, and most others, as they are."""
    return torch.where(x.amax((1, 2, 3), keepdim=True) > level, 1 - x, x)


@pytest.mark.parametrize("make", [Gate, lambda level: functools.partial(gated, level), lambda a: lambda x: gated(a, x)])
def test_a_setting_that_only_some_images_show_makes_a_new_cell(tmp_path, make):
    level = float(patterns(20)[0][:2].max())
    runs = [bp.run(design(names={"gate": make(each)}, defenses="gate"), tmp_path).cells() for each in (2.0, level)]
    assert runs[0]["clean_accuracy"][0] > runs[1]["clean_accuracy"][0]


@pytest.mark.parametrize(
    "use", ["import {0}\ndef f(x): return g({0}.T, x)", "from {0} import T\ndef f(x): return g(T, x)",
            "def f(x):\n import {0}\n return g({0}.T, x)"],
)  # fmt: skip
def test_an_edit_to_a_module_that_the_defence_imports_is_noticed(tmp_path, use):
    (tmp_path / "guard.py").write_text("from test_studies import gated as g\n" + use.format(name := tmp_path.name))
    accuracies = []
    for level in (2, float(patterns(20)[0][:2].max())):
        (tmp_path / f"{name}.py").write_text(f"T = {level}")
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        study = design(defenses=f"{tmp_path}/guard.py:f")
        accuracies += bp.run(study, tmp_path / "out").cells()["clean_accuracy"].tolist()
    assert accuracies[0] > accuracies[1]


def test_a_failing_cell_is_reported_and_tried_again(tmp_path):
    broken = [True]

    def fragile(images):
        if broken[0] and len(images) > 8:
            raise RuntimeError("<b>no more</b>")
        return images

    study = design(names={"fragile": fragile}, defenses=["none", "fragile", "median"], sources="grey-box")
    results = bp.run(study, tmp_path)
    (failed,) = results.failures
    assert failed["failure"].startswith("RuntimeError: <b>no more</b>, at test_studies.py:")
    with pytest.raises(bp.InputError, match="no more"):
        results.per_image(defense=failed["defense"])
    assert results.cells()["defense"].tolist() == ["none", "median"]
    assert "&lt;b&gt;no more" in (tmp_path / "report.html").read_text()
    broken[0] = False
    assert not bp.run(study, tmp_path).failures


@pytest.mark.parametrize("writes", [2, 5, 9, 14, 21])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, writes):
    study, left, real = design(bands=["none", "low(4)", "high(4)"], shard=6), iter(range(writes)), os.fsync

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(bp.InputError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        bp.run(study, tmp_path / "cut")
    assert bp.run(study, tmp_path / "cut").per_image().equals(bp.run(study, tmp_path / "plain").per_image())


def test_a_folder_serves_one_run_at_a_time_and_one_study(tmp_path):
    with claimed_folder(tmp_path, {"command": "run"}, False), pytest.raises(bp.InputError, match="Another run"):
        bp.run(design(), tmp_path)
    bp.run(design(), tmp_path)
    with pytest.raises(bp.InputError, match="different run"):
        bp.run(design(title="Another", eps=0.1), tmp_path)
    bp.run(design(title="Renamed"), tmp_path)
    with pytest.raises(bp.InputError, match="Unknown"):
        bp.run(design(attacks="mmi"), tmp_path, overwrite=True)
    assert len(bp.load_study(tmp_path).cells()) == 1


def test_unlabelled_images_are_attacked_away_from_each_targets_own_prediction(tmp_path):
    net, x = trained_net(), patterns(20)[0]
    names = {"rolled": Wrapped(net, after=lambda z: z.roll(1, 1)).eval()}
    results = bp.run(design(data=x, names=names, models=["net", "rolled"], sources="net"), tmp_path)
    alone = bp.evaluate(names["rolled"], x, bp.Threat(EPS), attack="mim(steps=3)", source=net)
    assert results.per_image(model="rolled")["robust"].tolist() == alone.robust.tolist()


def test_targets_and_detector_scores_get_columns(tmp_path):
    study = design(targets=["none", "random"], detector="confidence", sources="grey-box", eps=0.2)
    rows = bp.run(study, tmp_path).per_image(targets="random")
    top = trained_net()(patterns(20)[0]).detach().double().softmax(1).amax(1)
    assert rows["clean_score"].tolist() == pytest.approx(((1 - top) / top).log().tolist(), abs=0.01)
    assert rows["reached"].tolist() == ((rows["prediction"] == rows["target"]) * rows["clean"]).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("eps =", "esp ="), "Unknown key 'esp'. Did you mean 'eps'"),
        (('bands = ["none"', 'band = ["none"'), "Unknown key 'grid 1: band'. Did you mean 'bands'"),
        (("[names]", "[names]\nlimit = 5"), "move it above"),
        (('name = "Auto"', 'name = "Auto"\nshard = 3'), "Move it above"),
        (('"12/255"', "12/255"), "not valid TOML"),
        (('"12/255"', "12"), "Did you mean 12/255"),
        (('data = "data.npz"', ""), "gives no data"),
        (("high(4)", "high(40)"), "larger than the 12 x 12"),
        (('"median"', '"mediam"'), "Did you mean 'median'"),
        (('["net", "other"]\n', '["net", "othre"]\n'), "Did you mean 'other'"),
        (("seeds = [0, 1]", "seeds = [0, 1.5]"), "grid 3: seeds is 1.5"),
        (("seeds = [0, 1]", f"seeds = {list(range(1000))}"), "12,012 cells, and the limit is 10,000"),
        (('"study_files.py:other"', '{ model = "study_files.py:other", wieghts = "x" }'), "Did you mean 'weights'"),
        (("shard = 6", 'baseline = "mediam"'), "No cell has the baseline 'mediam'. Did you mean 'median'"),
        (('name = "Auto"', 'name = "Auto"\nbaseline = "median"'), "No cell has the baseline 'median'"),
        (("shard = 6", 'baseline = { defence = "none" }'), "Did you mean 'defense'"),
        (('"median"', "{ size = [2, 3] }"), "Write a sweep like"),
        (('"median"', '{ sweep = "median", size = [] }'), "An option has no values"),
        (('"median"', '{ sweep = "median", sise = [2, 3] }'), "Did you mean 'size'"),
        (('"median"', f'{{ sweep = "x", a = {[*range(999)]}, b = {[*range(999)]} }}'), "998,001 variants"),
        (('"data.npz"', '"gone.npz"'), "no file or folder"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, cli, change, message):
    path = write_study(tmp_path)
    path.write_text(path.read_text().replace(*change))
    status, _, errors = cli("run", path, "--out", tmp_path / "out")
    assert (status, message in errors) == (2, True), errors
    assert not (tmp_path / "out").exists()


def test_a_file_saved_on_windows_runs_from_anywhere(tmp_path, cli, monkeypatch, finished):
    path = write_study(tmp_path / "in")
    text = path.read_text().replace('"data.npz"', r"'..\in\data.npz'").partition('[[grid]]\nname = "Auto"')[0]
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    status, _, errors = cli("run", "in/study.toml", "--out", "out", "--dry-run")
    assert (status, "10 of 10 cells to run: about" in errors, Path("out").exists()) == (0, True, False)
    assert cli("run", "in/study.toml", "--out", "out")[0] == 0
    assert Path.cwd() == tmp_path
    assert bp.load_study("out").per_image().equals(finished.per_image(grid="White"))


def test_the_cost_is_what_a_transfer_study_spends(tmp_path, capsys):
    results = bp.run(design(sources=[["net", "other"]], defenses=["none", "median"], checks=False), tmp_path)
    announced = int(capsys.readouterr().err.split("about ")[1].split()[0].replace(",", ""))
    assert results.cells()["passes"].sum() == pytest.approx(announced, rel=0.05)


def test_every_chart_and_table_can_be_saved(finished, cli):
    assert cli("report", finished.folder, *(f"--save={kind}" for kind in ("svg", "pdf", "csv", "tex")))[0] == 0
    page, saved = (finished.folder / "report.html").read_text(), list((finished.folder / "exported").iterdir())
    kinds = Counter(path.suffix for path in saved)
    assert kinds[".svg"] == kinds[".pdf"] == page.count('class="chart"') >= 4
    assert kinds[".csv"] == kinds[".tex"] == page.count('class="rates"') >= 4
    (table,) = (path for path in saved if path.match("*auto-accuracy*.csv"))
    assert pd.read_csv(table)["white-box"].tolist() == finished.cells(grid="Auto")["robust_accuracy"].tolist()
    assert r"bit\_depth & " in table.with_suffix(".tex").read_text()


def test_users_text_stays_text(tmp_path):
    name = "=1+1 <script> $x$ 100%"
    study = design(names={name: trained_net()}, models=[name, "net"], sources="other", title=name, about=name)
    bp.run(study, tmp_path).report(["csv", "tex"])
    assert "<script>" not in (tmp_path / "report.html").read_text()
    for path in [*tmp_path.glob("*.csv"), *tmp_path.glob("exported/*.csv")]:
        assert "'=1+1" in path.read_text() and ",=1" not in path.read_text()
    for path in [*tmp_path.glob("exported/*.tex"), tmp_path / "exported/paper/section.tex"]:
        assert r"\$x\$" in path.read_text() and r"100\%" in path.read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["title"] == name
