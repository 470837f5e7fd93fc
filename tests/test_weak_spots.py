"""Accuracy per class, and what a report and a gate make of it."""

import numpy as np
import pandas
import pytest
import torch
from helpers import NET, Apply, linear_distances, linear_problem, patterns

import bandprobe as bp


def test_each_class_has_its_own_accuracy_and_its_errors_are_counted(net, tmp_path):
    x, y = patterns(60)
    result = bp.evaluate(net, (x, y), bp.Threat(0.05), out=tmp_path)
    images, classes = (pandas.read_csv(tmp_path / name) for name in ("per_image.csv", "per_class.csv"))
    assert dict(zip(classes.label, classes.accuracy, strict=True)) == pytest.approx(
        dict(images.groupby("label").robust.mean())
    )
    assert classes.accuracy.is_monotonic_increasing and classes.accuracy.nunique() > 1
    fooled = images[images.robust < images.clean].groupby(["label", "prediction"]).size()
    assert result.record.weak_spots.confusions[0].images == fooled.max()


def test_a_model_that_always_gives_the_commonest_answer_is_shown_up():
    x, y = patterns(100)[0], (torch.arange(100) >= 90).long()
    constant = Apply(lambda images: torch.tensor([5.0, 0.0]) + 0.01 * images.flatten(1)[:, :2])
    result = bp.evaluate(constant, (x, y), bp.Threat(0.03), checks=False)
    assert result.robust_accuracy == pytest.approx(0.9)
    assert "always answering class 0 would score 90.0%" in result.verdict and "(class 1) keeps 0.0%" in result.verdict


def test_the_gate_can_be_put_on_the_worst_class(cli, tmp_path):
    x, y = patterns(120)
    y[(y == 3).nonzero()[:20]] = 2  # class 2 now holds many images that the model calls 3
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    command = ("evaluate", "--model", NET, "--data", tmp_path / "data.npz", "--eps", 0.001, "--out", tmp_path / "out")
    assert cli(*command, "--fail-under", 0.6)[0] == 0 == cli(*command, "--fail-worst-class-under", 0.3)[0]
    status, _, errors = cli(*command, "--fail-worst-class-under", 0.6)
    assert status == 3 and "class 2" in errors
    status, _, errors = cli(*command, "--limit", 2, "--overwrite", "--fail-worst-class-under", 0.01)
    assert status == 3 and "classes have an image" in errors


def test_the_gallery_holds_the_fooled_images_that_were_least_sure_in_any_shard():
    model, x, y = linear_problem(40)
    distances = linear_distances(model, x, y, "linf")
    result = bp.evaluate(model, (x, y), bp.Threat(float(distances.median())), attack="fgsm", shard=7)
    assert result.gallery["name"].tolist() == [str(each) for each in distances.argsort()[:4].tolist()]


def test_the_effort_table_counts_every_budget(net, data):
    def effort(*budgets):
        result = bp.evaluate(net, data, [bp.Threat(each) for each in budgets])
        return sum(stage.passes for stage in result.record.stages), sum(result.summary["passes"].values())

    (one, whole_one), (three, whole_three) = effort(0.1), effort(0.03, 0.05, 0.1)
    assert three - one > 0.8 * (whole_three - whole_one) > 0
