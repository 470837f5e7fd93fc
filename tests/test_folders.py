"""A run loses none of the user's files, reuses nothing stale, and leaves a record that repeats it."""

import html
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NET, Wrapped, patterns, picture, save_folder, trained_net

import bandprobe as bp
from bandprobe.engine import session
from bandprobe.models import placement
from bandprobe.report.privacy import without_absolute_paths
from bandprobe.tasks.training import loop, train

THREAT = bp.Threat(0.03)
TRAIN = {"recipe": "standard(width=4)", "epochs": 1, "batch_size": 16}


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def test_weights_are_replaced_only_by_finished_weights_and_never_by_their_own_use(npz, tmp_path, monkeypatch):
    out = bp.train(data=npz, out=tmp_path / "t", **TRAIN)
    before = files_in(out)
    for overwrite in (False, True):
        for run in (
            lambda: bp.evaluate(out, npz, THREAT, out=out, overwrite=overwrite, checks=False),  # noqa: B023
            lambda: bp.train(data=npz, out=out, model=out, overwrite=overwrite, **TRAIN),  # noqa: B023
            lambda: bp.train(data=npz, out=out, model=bp.load_model(out), overwrite=overwrite, **TRAIN),  # noqa: B023
        ):
            with pytest.raises(bp.InputError, match=r"Choose another folder\.$"):
                run()
    assert files_in(out) == before

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "fit", stop)
        bp.train(data=npz, out=out, seed=1, overwrite=True, **TRAIN)
    assert (out / "model.safetensors").read_bytes() == before[out / "model.safetensors"]
    resumed, fresh = (bp.load_model(bp.train(data=npz, out=each, seed=1, **TRAIN)) for each in (out, tmp_path / "u"))
    assert torch.equal(resumed.network.head.weight, fresh.network.head.weight)


def test_a_run_never_replaces_the_images_that_it_scores(net, data, tmp_path):
    bp.evaluate(net, data, THREAT, attack="fgsm", out=tmp_path, save_images=True)
    with pytest.raises(bp.InputError, match="This run reads"):
        bp.evaluate(net, data, THREAT, attack=f"images('{tmp_path}/adversarial')", out=tmp_path, overwrite=True)


@pytest.mark.parametrize("name", ["run.json", "summary.json", "rows.npz", ".lock"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_users_file_under_one_of_our_names_is_refused(name, overwrite, net, data, tmp_path):
    (tmp_path / "store").mkdir()
    for path in (tmp_path / name, tmp_path / "store/000000000.npz"):
        path.write_text('{"format": 1, "command": "mine"}')
    before = files_in(tmp_path)
    with pytest.raises(bp.InputError, match="belongs to no bandprobe run"):
        bp.evaluate(net, data, THREAT, attack="fgsm", out=tmp_path, overwrite=overwrite)
    assert files_in(tmp_path) == before and (tmp_path / name).read_text()


def test_the_users_files_among_ours_outlive_overwrite_and_export(net, data, tmp_path, cli):
    out, curve = tmp_path / "out", [THREAT, bp.Threat(0.01)]
    bp.evaluate(net, data, curve, attack="fgsm", out=out, save_images=True)
    cli("report", out, "--save", "svg")
    mine = [out / name for name in ("adversarial/000099.png", "exported/01-mine.svg", "store/notes.txt")]
    for path in (*mine, tmp_path / "target"):
        path.write_text("mine")
    (out / ".report.html.partial").symlink_to(tmp_path / "target")
    (out / ".bandprobe-files").write_text((out / ".bandprobe-files").read_text() + f"../target\n{tmp_path}/target\n")
    assert cli("report", out, "--save", "svg")[0] == 0
    bp.evaluate(net, data, THREAT, attack="fgsm", out=out, overwrite=True)
    assert all(path.read_text() == "mine" for path in (*mine, tmp_path / "target"))
    assert [*(out / "adversarial").iterdir(), *(out / "exported").iterdir()] == mine[:2]


def test_a_result_is_saved_in_its_own_folder_and_loads_as_it_was(net, data, tmp_path):
    options = {"defense": "warp", "attack": "pgd(2)", "targets": "random", "out": tmp_path / "run"}
    result = bp.evaluate(net, data, [THREAT, bp.Threat(0.01)], **options)
    for folder in (result.save(tmp_path / "run"), result.save(tmp_path / "run", True), result.save(tmp_path / "copy")):
        loaded = bp.load_result(folder)
        assert (loaded.summary, loaded.per_image(), str(loaded)) == (result.summary, result.per_image(), str(result))
        assert torch.equal(loaded.robust, result.robust) and loaded.findings == result.findings
    assert bp.evaluate(net, data, [THREAT, bp.Threat(0.01)], **options).summary["seconds"] == result.summary["seconds"]


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, images, labels):
        return images + self.by


def test_two_attack_objects_of_one_class_do_not_resume_each_other(net, data, tmp_path):
    torchattacks = pytest.importorskip("torchattacks")
    for number, make in enumerate((Shift, lambda eps: torchattacks.FGSM(net, eps))):
        for _ in range(2):
            bp.evaluate(net, data, THREAT, attack=make(0.0), out=tmp_path / str(number))
        with pytest.raises(bp.InputError, match="differs in: attacks"):
            bp.evaluate(net, data, THREAT, attack=make(0.03), out=tmp_path / str(number))


@pytest.mark.parametrize(
    "noise", [torch.randn_like, lambda x: torch.tensor(np.random.default_rng().normal(size=x.shape))]
)
def test_a_noise_level_that_is_read_from_a_file_is_part_of_the_run(noise, net, data, tmp_path):
    def noisy(images):
        return images + float((tmp_path / "level.txt").read_text()) * noise(images)

    (tmp_path / "level.txt").write_text("0.01")
    for _ in range(2):
        bp.evaluate(net, data, THREAT, attack="fgsm", defense=noisy, out=tmp_path / "out")
    (tmp_path / "level.txt").write_text("0.02")
    with pytest.raises(bp.InputError, match="different run"):
        bp.evaluate(net, data, THREAT, attack="fgsm", defense=noisy, out=tmp_path / "out")


def test_a_stream_is_resumed_only_on_the_same_images(net, tmp_path):
    x, y = patterns(12)

    def evaluate(count, scale=1):
        stream = iter([(x[:8], y[:8]), (x[8:count] * scale, y[8:count])][: 1 + (count > 8)])
        return bp.evaluate(net, stream, THREAT, attack="fgsm", shard=4, out=tmp_path)

    assert evaluate(12).per_image() == evaluate(12).per_image()
    for changed in ((8,), (12, 0.9)):
        with pytest.raises(bp.InputError, match="images or labels"):
            evaluate(*changed)


def test_training_notices_new_code_and_new_images_of_the_same_size(tmp_path):
    x, y = patterns(32)
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / "photos" / str(int(label))).mkdir(parents=True, exist_ok=True)
        picture(image).save(folder / f"{number}.bmp")
    source = "from helpers import *\ndef build(): return Wrapped(trained_net(), lambda x: x * {})"
    options = {"data": tmp_path / "photos", "out": tmp_path / "t", "model": f"{tmp_path}/net.py:build", **TRAIN}
    (tmp_path / "net.py").write_text(source.format(1))
    bp.train(**options), bp.train(**options)
    (tmp_path / "net.py").write_text(source.format(2))
    with pytest.raises(bp.InputError, match="differs in: code"):
        bp.train(**options)
    (tmp_path / "net.py").write_text(source.format(1))
    picture(1 - x[0]).save(tmp_path / "photos/0/0.bmp")
    with pytest.raises(bp.InputError, match="differs in: images"):
        bp.train(**options)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors"])
def test_one_flipped_bit_in_the_weights_is_noticed(name, npz, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr("bandprobe.core.folders.Folder.remove", lambda *_: None)
        out = bp.train(data=npz, out=tmp_path / "t", **TRAIN)
    content = bytearray((out / name).read_bytes())
    content[-40] ^= 1
    (out / "model.safetensors").unlink()
    (out / name).write_bytes(content)
    with pytest.raises(bp.InputError, match="is damaged"):
        bp.train(data=npz, out=out, **TRAIN)


def test_identity_does_not_change_when_models_are_copied_to_a_device(net, data, tmp_path, monkeypatch):
    """On another device every module is a copy."""
    import copy

    options = {"attack": "fgsm", "defense": "denoiser(any_size=true)", "out": tmp_path / "run"}
    first = bp.evaluate(net, data, THREAT, **options)
    for module in (session, placement):
        monkeypatch.setattr(module, "placed", lambda model, device: copy.deepcopy(model))
    assert bp.evaluate(net, data, THREAT, batch_size=5, **options).summary["seconds"] == first.summary["seconds"]
    study = {"data": data, "eps": 0.03, "models": "net", "attacks": "fgsm", "names": {"net": net}, "shard": 12}
    assert not bp.run(study | {"defenses": options["defense"]}, tmp_path / "study", workers=2).failures


def test_the_recorded_commands_repeat_their_runs_and_the_page_shows_no_absolute_path(cli, tmp_path):
    home = tmp_path / "my files"
    photos = save_folder(home / "photos", *patterns(32), "abcd")
    torch.save(trained_net().state_dict(), home / "best.pt")
    model = "--model", NET, "--weights", home / "best.pt", "--mean", "0.01", "--std", "0.99", "--data", photos
    cli("evaluate", *model, "--limit", 20, "--eps", "2/255,0.05", "--defense", "jpeg(90)", "--out", tmp_path / "a")
    cli("train", "standard", *model, "--limit", 20, "--epochs", 2, "--batch-size", 8, "--out", tmp_path / "t")
    for record, again in (("a/summary.json", "b"), ("t/card.json", "u")):
        stored = json.loads((tmp_path / record).read_text())
        assert stored.get("settings", stored)["weights"] == str(home / "best.pt")
        assert cli(*shlex.split(stored["command"])[1:-1], tmp_path / again)[0] == 0
    assert bp.load_result(tmp_path / "a").per_image() == bp.load_result(tmp_path / "b").per_image()
    first, second = (bp.load_model(NET, weights=tmp_path / each).state_dict() for each in "tu")
    assert all(torch.equal(first[name], second[name]) for name in first)
    page = html.unescape((tmp_path / "a/report.html").read_text())
    assert "best.pt" in page and "8/255" not in page and "2/255" in page
    assert "my files" not in page and tmp_path.name not in page and os.fspath(tmp_path.parent) not in page


def test_paths_are_cut_to_what_tells_them_apart():
    given = ["/a b/v1/best", {"x": "jpeg('/a b/v2/best') at 8/255"}, r"C:\Users\me\net.py:build", "timm/resnet18"]
    assert without_absolute_paths(given) == [
        "v1/best",
        {"x": "jpeg('v2/best') at 8/255"},
        "net.py:build",
        "timm/resnet18",
    ]


def test_a_study_does_not_pair_other_images_that_share_their_names(net, tmp_path):
    names = {"net": Wrapped(net).eval(), "one": patterns(12), "two": patterns(12, 1), "again": patterns(12)}
    grids = [{"name": name, "data": name} for name in ("one", "two", "again")]
    study = bp.run({"eps": 0.03, "models": "net", "attacks": "fgsm", "names": names, "grid": grids}, tmp_path)
    assert study.compare({"grid": "one"}, {"grid": "again"}).p == 1
    with pytest.raises(bp.InputError, match="different images"):
        study.compare({"grid": "one"}, {"grid": "two"})


def test_evaluate_on_workers_gives_the_same_rows_and_images(data, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import helpers\nclass Net(helpers.Wrapped): pass\nnet = Net(helpers.trained_net())"
    )
    net = bp.load_model(f"{tmp_path}/mine.py:net")
    alone, together = (bp.evaluate(net, data, THREAT, shard=8, workers=count) for count in (1, 2))
    assert alone.per_image() == together.per_image() and torch.equal(alone.adversarial, together.adversarial)
