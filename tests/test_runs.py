"""What a run writes, and that it never loses or misreuses earlier work."""

import csv
import json
import re
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from helpers import NET, Wrapped, patterns, save_folder, size_of, trained_net

import bandprobe as bp
from bandprobe.engine.store import Store

THREAT = bp.Threat(0.03)


@pytest.fixture
def run(cli, folder, tmp_path):
    def evaluate(*words):
        return cli("evaluate", "--model", NET, "--data", folder, "--eps", "8/255", "--out", tmp_path / "out", *words)

    return evaluate


def rows_in(folder):
    return list(csv.DictReader((folder / "per_image.csv").read_text("utf-8-sig").splitlines()))


def test_the_command_writes_what_python_returns(run, net, folder, tmp_path):
    status, out, errors = run("--defense", "median(3)", "--defense", "jpeg", "--band", "low(6)")
    wanted = bp.evaluate(net, folder, bp.Threat(8 / 255, band="low(6)"), defense=["median(3)", "jpeg"])
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert status == 0 and "a -> 0, b -> 1" in errors and str(wanted) in out
    assert (summary["format"], summary["images"], tuple(summary["interval"])) == (2, 24, wanted.interval)
    assert [float(row["robust"]) for row in rows_in(tmp_path / "out")] == wanted.robust.tolist()


def test_the_page_is_self_contained_and_can_be_made_again(run, cli, tmp_path):
    run("--eps", "2/255,8/255")
    page = (tmp_path / "out/report.html").read_text()
    assert (
        page.index("What to do next")
        < page.index("DCT spectrum")
        < page.index("at L-inf 8/255 (95%")
        < page.index("Settings")
    )
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    (tmp_path / "out/report.html").unlink()
    assert cli("report", tmp_path / "out")[0] == 0 and (tmp_path / "out/report.html").read_text() == page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "absent"], "no file or folder"),
        (["--attack", "pgdd"], "Did you mean 'pgd'"),
        (["--defense", "jpeg(quality="], "Cannot read"),
        (["--eps", "8"], "8/255"),
        (["--eps", "1"], "1/255"),
        (["--band", "low(13)"], "larger than the 12 x 12 image"),
        (["--model", "builtin:cifar10-standrd"], "Did you mean 'cifar10-standard'"),
        (["--model", "resnet"], "Cannot find the model"),
        (["--device", "abacus"], "device"),
        (["--targets", "data"], "no target"),
        (["--limit", "0"], "1 or more"),
        (["--classes", "a,b"], "--classes"),
        (["--fail-under", "40"], "such as 0.4"),
        (["--fail-under", "0.1", "--eps", "0.1,0.2"], "one budget"),
        (["--defense", "pixeldefend"], "bandprobe train pixelcnn"),
    ],
)
def test_bad_input_ends_with_status_2_before_anything_is_written(words, message, run, tmp_path):
    status, _, errors = run(*words)
    assert status == 2 and message in errors and len(errors.splitlines()) <= 2
    assert not (tmp_path / "out").exists()


def test_the_gate(run, folder):
    assert run("--fail-under", "0.1")[0] == 0
    assert run("--fail-under", "0.9")[0] == 3
    assert run("--fail-under", "0.1", "--attack", "auto(passes=6)", "--overwrite")[0] == 3
    assert run("--fail-under", "0.1", "--data", folder / "a")[0] == 2


@pytest.mark.parametrize("attack", ["noise", "square(queries=10)", "pgd(1, step_size=0.0001)"])
def test_a_weak_attack_cannot_pass_the_gate(attack, run, tmp_path):
    assert run("--eps", "0.07", "--attack", attack)[0] == 0
    assert bp.load_result(tmp_path / "out").interval[0] > 0.3
    assert run("--eps", "0.07", "--attack", attack, "--fail-under", "0.3", "--overwrite")[0] == 3


def test_repeated_images_count_once_at_the_gate(run, folder, tmp_path):
    rows = [f"{path},{'abcd'.index(path.parent.name)}" for path in sorted(folder.glob("*/*.png"))]
    for times in (1, 10):
        (tmp_path / "list.csv").write_text("\n".join(["file,label", *rows * times]))
        assert run("--data", tmp_path / "list.csv", "--fail-under", "0.5", "--overwrite")[0] == 3
        assert bp.load_result(tmp_path / "out").robust_accuracy > 0.6


def test_an_earlier_run_is_never_silently_replaced(run, tmp_path):
    run("--save-images")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = (tmp_path / "out/summary.json").read_text()
    status, _, errors = run("--save-images", "--seed", "1")
    assert status == 2 and "differs in: seed" in errors
    assert run("--overwrite", "--data", "absent")[0] == run("--overwrite", "--classes", "b,a,c,d")[0] == 2
    assert (tmp_path / "out/summary.json").read_text() == before
    assert run("--seed", "1", "--overwrite")[0] == 0
    assert (tmp_path / "out/notes.txt").exists() and not (tmp_path / "out/adversarial").exists()


def test_results_never_share_a_folder_with_their_data(run, folder, tmp_path):
    run("--save-images")
    assert run("--data", tmp_path / "out/adversarial", "--overwrite")[0] == run("--out", folder / "run")[0] == 2
    assert len(list((tmp_path / "out/adversarial").glob("*.png"))) == 24


def test_save_keeps_other_work(net, data, tmp_path):
    first, second = (bp.evaluate(net, data, bp.Threat(eps), attack="fgsm") for eps in (0.01, 0.1))
    first.save(tmp_path / "a"), first.save(tmp_path / "a")
    with pytest.raises(bp.InputError, match="overwrite"):
        second.save(tmp_path / "a")
    (tmp_path / "summary.json").write_text("someone else's")
    with pytest.raises(bp.InputError, match="belongs to no bandprobe run"):
        first.save(tmp_path, overwrite=True)
    with FileLock(tmp_path / "a/.lock"), pytest.raises(bp.InputError, match="Another run"):
        first.save(tmp_path / "a")


def test_an_interrupted_run_resumes_without_repeating_work(net, tmp_path, monkeypatch):
    data, options, saved = patterns(600), {"attack": "pgd(2)", "defense": "warp"}, []
    wanted, save = bp.evaluate(net, data, THREAT, **options), Store.save

    def save_and_stop(self, key, shard, name=None):
        save(self, key, shard, name)
        saved.extend([] if name else [shard.first])
        if len(saved) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        bp.evaluate(net, data, THREAT, out=tmp_path, **options)
    assert bp.evaluate(net, data, THREAT, out=tmp_path, **options).per_image() == wanted.per_image()
    assert saved == [0, 250, 500]


def test_changed_weights_code_or_images_are_never_resumed(net, data, tmp_path):
    def evaluate(model, pairs):
        return bp.evaluate(model, list(zip(*pairs, strict=True)), THREAT, attack="fgsm", out=tmp_path)

    evaluate(Wrapped(net), data)
    nudged = trained_net()
    nudged[0].bias.data += 1e-6
    later_change = torch.cat([data[0][:-1], data[0][-1:] * 0.99])
    for model, pairs in (
        (Wrapped(nudged), data),
        (Wrapped(net, lambda x: x**2), data),
        (Wrapped(net), (later_change, data[1])),
    ):
        with pytest.raises(bp.InputError, match="--overwrite"):
            evaluate(model, pairs)


@pytest.mark.parametrize("threat", [bp.Threat(7.6 / 255), bp.Threat(0.7, "l2")])
@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 12, 12), (4, 12, 12)])
def test_saved_images_stay_in_the_budget_and_reproduce_their_figure(threat, shape, tmp_path):
    net, (x, y) = trained_net(shape=shape), patterns(24, shape=shape)
    result = bp.evaluate(net, (x, y), threat, attack="pgd(10)", out=tmp_path, save_images=True)
    saved = bp.load_data(tmp_path / "adversarial").peek(24)
    assert threat.eps / 2 < size_of(saved.images - x, threat.norm).max() <= threat.eps + 1e-6
    again = bp.evaluate(net, tmp_path / "adversarial", bp.Threat(0))
    assert again.clean_accuracy == result.summary["saved_accuracy"] < 1


def test_saved_images_are_not_cropped_again(net, folder, tmp_path):
    model = bp.load_model(net, size=10)
    result = bp.evaluate(
        model, bp.load_data(folder, size=14), THREAT, attack="fgsm", out=tmp_path / "o", save_images=True
    )
    assert (bp.load_data(tmp_path / "o/adversarial", model).peek(24).images - result.adversarial).abs().max() < 1 / 255


def test_names_stay_text_everywhere(cli, data, tmp_path):
    names = ["<script>x", "=1+1", "[red]$\\x$", "\x1b[31m"]
    root = save_folder(tmp_path / "in", *data, names)
    for path in root.glob("*/00[0-3].png"):
        path.rename(path.with_name("same.png"))
    (tmp_path / "names.txt").write_text("\n".join(names))
    status, out, errors = cli(
        "evaluate", "--model", NET, "--data", root, "--classes", tmp_path / "names.txt", "--eps", "0.3",
        "--save-images", "--out", tmp_path / "out",
    )  # fmt: skip
    page = (tmp_path / "out/report.html").read_text()
    assert status == 0 and "\x1b" not in out + errors and "[red]" in errors
    assert "<script" not in page and "&lt;script&gt;x" in page
    assert not any(cell.startswith("=") for row in rows_in(tmp_path / "out") for cell in row.values())
    assert len(list((tmp_path / "out/adversarial").glob("*.png"))) == 24


def test_no_name_writes_outside_the_folder(net, folder, tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/er/t.csv").write_text(f"file,label\n../../photos/a/000.png,0\n{folder}/b/001.png,1\n")
    before = set(tmp_path.rglob("*"))
    bp.evaluate(net, tmp_path / "deep/er/t.csv", THREAT, out=tmp_path / "out", save_images=True)
    assert all(path.is_relative_to(tmp_path / "out") for path in set(tmp_path.rglob("*")) - before)


def test_a_transfer_run_names_its_setting_and_spends_its_budget(net, data):
    result = bp.evaluate(net, data, bp.Threat(0.2), source=trained_net())
    assert "transfer attack (auto) at L-inf 0.2 with no band" in result.verdict
    assert (result.adversarial - data[0]).flatten(1).abs().amax(1).tolist() == pytest.approx([0.2] * 24)
    plain = bp.evaluate(net, data, bp.Threat(0.2), source=trained_net(), attack="mim")
    assert torch.equal(plain.adversarial, bp.craft(net, data, bp.Threat(0.2), attack="mim"))


def test_list(cli):
    assert "mim(steps=10" in cli("list", "attacks")[1]
    assert all(word in cli("list")[1] for word in ("low(n)", "eps=16/255", "builtin:cifar10-pgd", "interpolated"))
    assert cli("list", "atacks")[0] == 2


def test_help_does_not_import_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import bandprobe.__main__"
    assert subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True).stdout.endswith(
        "False\n"
    )
