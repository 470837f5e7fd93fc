"""Crafted files, ranges in a defence's options, and a study's exported images."""

import csv
import json

import numpy as np
import pytest
import torch
from helpers import NET, patterns, trained_net
from PIL import Image

import bandprobe as bp
from bandprobe.results.study_images import export_images

THREAT = bp.Threat(16 / 255)


def pixels(folder, pattern="*.png"):
    """As Pillow reads them."""
    images = np.stack([np.atleast_3d(Image.open(path)) for path in sorted(folder.glob(pattern))])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(("options", "pattern"), [((), "*.png"), (("--jpeg", 30), "*.jpg")])
def test_the_command_scores_what_the_files_hold(cli, net, npz, tmp_path, options, pattern):
    out, (x, y) = tmp_path / "out", patterns(64)
    status, text, _ = cli("craft", "--model", NET, "--data", npz, "--eps", "16/255", "--out", out, *options)
    saved, summary = pixels(out / "adversarial", pattern), json.loads((out / "summary.json").read_text())
    answers = net(saved).argmax(1)
    assert status == 0 and f"{(answers != y).float().mean():.1%} read back" in text
    assert [int(row["prediction_saved"]) for row in rows(out / "per_image.csv")] == answers.tolist()
    assert summary["fooled"]["saved"] > summary["fooled"]["clean"] + 0.3
    assert summary["outside_budget"] == ((saved - x).flatten(1).abs().amax(1) > 16.01 / 255).sum()
    assert (summary["outside_budget"] > 0) == bool(options) == ("outside the budget" in text)
    again = bp.load_data(out / "adversarial/labels.csv").peek(64)
    assert torch.equal(again.images, saved) and torch.equal(again.labels, y)


def test_jpeg_files_are_crafted_through_the_codec(net, data, tmp_path):
    options = {"attack": "mim(3)", "jpeg": 40}
    saved = bp.craft(net, data, THREAT, out=tmp_path, **options)
    through = bp.craft(net, data, THREAT, attack="mim(3)", defense="jpeg(40)")
    plain = bp.craft(net, data, THREAT, attack="mim(3)")
    codec = bp.build("jpeg(40)")
    assert torch.equal(saved, pixels(tmp_path / "adversarial", "*.jpg"))
    assert (codec(through) - saved).abs().mean() < (codec(plain) - saved).abs().mean() / 2


def test_crafting_resumes_and_replaces_nothing_unasked(net, data, tmp_path):
    first = bp.craft(net, data, THREAT, attack="mim(7)", out=tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("adversarial/*.png")}
    assert torch.equal(first, bp.craft(net, data, THREAT, attack="mim(7)", out=tmp_path))
    assert all(path.stat().st_mtime_ns == when for path, when in written.items())
    next(iter(written)).unlink()
    assert torch.equal(first, bp.craft(net, data, THREAT, attack="mim(7)", out=tmp_path))
    for models, options in ((net, {"jpeg": 90}), ([net, trained_net()], {})):
        with pytest.raises(bp.InputError, match="different run"):
            bp.craft(models, data, THREAT, attack="mim(7)", out=tmp_path, **options)
    bp.craft(net, data, THREAT, attack="mim(7)", out=tmp_path, jpeg=90, overwrite=True)
    assert not list(tmp_path.glob("adversarial/*.png"))


def test_what_files_cannot_hold_is_refused(net, data, tmp_path):
    for options in ({"jpeg": 0, "out": tmp_path}, {"jpeg": True, "out": tmp_path}, {"jpeg": 90}):
        with pytest.raises(bp.InputError, match=r"quality|folder"):
            bp.craft(net, data, THREAT, **options)
    shape = (2, 7, 10)
    with pytest.raises(bp.InputError, match="grey or RGB"):
        bp.craft(trained_net(shape=shape), patterns(4, shape=shape), THREAT, jpeg=90, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_every_model_of_an_ensemble_stands_behind_the_defence(net, data):
    alone, twice = (
        bp.craft(models, data, THREAT, attack="fgsm", defense="median(3)") for models in (net, [net, trained_net()])
    )
    assert (alone != twice).float().mean() < 1e-3


def test_a_range_gives_each_image_one_of_its_values_evenly():
    x = torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(0)).repeat(600, 1, 1, 1)
    defense = bp.build("bit_depth(bits=uniform(2, 4))")
    defense.seed = 0
    seen = defense(x)
    counts = [int((seen == (x * top).round() / top).flatten(1).all(1).sum()) for top in (3, 7, 15)]
    assert sum(counts) == 600 and min(counts) > 160
    assert defense.random and bp.build(defense.spec).spec == defense.spec


@pytest.mark.parametrize(
    "spec", ["jpeg(quality=uniform(40, 90))", "median(choice(3, 5))", "gaussian_noise(uniform(0.01, 0.05), draws=2)"]
)
def test_a_range_is_attacked_through_at_any_batch_size(spec):
    net, (x, y) = trained_net().double(), patterns(6)
    one, many = (
        bp.evaluate(net, (x.double(), y), bp.Threat(0.2), attack="bim(2)", defense=spec, batch_size=size)
        for size in (2, 64)
    )
    torch.testing.assert_close(one.adversarial, many.adversarial)
    assert one.robust_accuracy < one.clean_accuracy - 0.5


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("jpeg(uniform(90, 40))", "lower end"), ("jpeg(uniform(40))", "lower end"), ("median(choice())", "choice"),
        ("jpeg(uniform(40, 101))", "quality=101"), ("jpeg(uniform(40.5, 90))", "integer"),
        ("mim(steps=uniform(1, 5))", "only a defence"), ("rotation(uniform(1, 99), uniform(1, 99))", "limit"),
    ],
)  # fmt: skip
def test_a_bad_range_is_explained(spec, message):
    with pytest.raises(bp.InputError, match=message):
        bp.build(spec)


def test_a_studys_images_are_exported_once_per_set(cli, npz, tmp_path):
    design = {"data": str(npz), "limit": 10, "shard": 4, "models": NET, "sources": "grey-box", "attacks": "fgsm"}
    design |= {"defenses": ["jpeg", "median"], "bands": ["none", "low(4)"], "eps": ["8/255", 0.01]}
    study, out = bp.run(design | {"keep_images": True}, tmp_path / "study"), tmp_path / "out"
    assert cli("export", study.folder, "--out", out, "--where", "eps=8/255")[0] == 0
    cells = rows(out / "cells.csv")
    assert len(cells) == 4 and len({cell["folder"] for cell in cells}) == 2
    for cell in cells:
        wanted = study.adversarial(band=cell["band"], eps="8/255")
        assert (pixels(out / cell["folder"]) - wanted).abs().max() <= 0.501 / 255
    (fine,) = export_images(study, tmp_path / "fine", {"eps": 0.01, "band": "none"})
    loaded = bp.load_data(fine / "labels.csv").peek(10).images
    assert (loaded - study.adversarial(band="none", eps=0.01)).abs().max() < 1e-5
    with pytest.raises(bp.InputError, match="keep_images"):
        export_images(bp.run(design | {"eps": 0.01}, tmp_path / "lean"), tmp_path / "none", {})
