import json

import pytest
import torch
from helpers import NET, patterns, snapshot, trained_net

import bandprobe as bp
from bandprobe.networks.weights import SHIPPED, load_tensors, locate, shipped_names
from bandprobe.tasks.training import loop

DATA = patterns(128, 1)
QUICK = {"epochs": 6, "batch_size": 32, "flip": False}


def weights(folder):
    return load_tensors(locate(folder))[0]


@pytest.mark.parametrize("recipe", ["standard", "mixup", "adversarial", "interpolated"])
def test_classifiers_learn_and_load_from_their_folder(recipe, tmp_path, data):
    bp.train(f"{recipe}(width=8)", DATA, tmp_path, test=data, **QUICK)
    accuracy = (bp.load_model(tmp_path)(data[0]).argmax(1) == data[1]).float().mean().item()
    assert accuracy > 0.85
    assert json.loads((tmp_path / "card.json").read_text())["measured"]["clean_accuracy"] == pytest.approx(
        accuracy, abs=1e-4
    )


def test_adversarial_training_takes_a_band_and_sources(tmp_path):
    options = {"threat": bp.Threat(0.04, band="low(4)"), "attack": "pgd(2)", **QUICK}
    alone = weights(bp.train("adversarial(width=4)", DATA, tmp_path / "a", **options))
    joined = weights(bp.train("adversarial(width=4)", DATA, tmp_path / "b", source=[trained_net()], **options))
    assert not torch.equal(alone["head.weight"], joined["head.weight"])
    assert "--band 'low(4)'" in json.loads((tmp_path / "b/card.json").read_text())["command"]


@pytest.mark.parametrize(
    ("recipe", "model"),
    [("interpolated(width=4)", None), ("standard", NET), ("pixelcnn(8, 1, 2)", None), ("denoiser(width=2)", NET)],
)
def test_an_interrupted_run_resumes_to_the_same_weights(recipe, model, tmp_path, monkeypatch):
    options = {"model": model, "epochs": 2, "batch_size": 32}
    wanted = weights(bp.train(recipe, DATA, tmp_path / "whole", **options))
    save = loop._save

    def save_and_stop(path, network, optimizers, step):
        save(path, network, optimizers, step)
        if step == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        bp.train(recipe, DATA, tmp_path / "cut", **options)
    resumed = weights(bp.train(recipe, DATA, tmp_path / "cut", **options))
    assert all(torch.equal(resumed[name], wanted[name]) for name in wanted)
    with pytest.raises(bp.InputError, match="differs in: seed"):
        bp.train(recipe, DATA, tmp_path / "cut", seed=1, **options)


def test_fine_tuning_sizes_the_head_and_trains_a_copy(net, tmp_path):
    before, (x, y) = snapshot(net), patterns(96, classes=3)
    bp.train("standard", (x, y), tmp_path, model=net, rate=0.02, **QUICK)
    assert snapshot(net) == before
    with pytest.raises(bp.InputError, match="--weights"):
        bp.load_model(tmp_path)
    logits = bp.load_model(net, weights=tmp_path)(x)
    assert logits.shape[1] == 3 and (logits.argmax(1) == y).float().mean() > 0.9


def test_class_folders_give_the_model_their_names(folder, tmp_path, cli):
    status, *_ = cli(
        "train", "standard(width=4)", "--data", folder, "--size", 8, "--epochs", 1, "--out", tmp_path / "m"
    )
    info = bp.load_model(tmp_path / "m").info
    assert (status, info.class_names, info.size) == (0, tuple("abcd"), (8, 8))


@pytest.mark.parametrize("guidance", ["pixel", "feature", "logit"])
def test_the_denoiser_learns_under_each_guidance(guidance, net, tmp_path):
    threat, (x, y) = bp.Threat(0.1), patterns(48)
    bp.train(
        f"denoiser({guidance}, width=4)", DATA, tmp_path, model=net, threat=threat, epochs=10, batch_size=16, rate=0.2
    )
    attacked = bp.craft(net, (x, y), threat, attack="pgd(3)")
    before, after = (
        (net(each) - net(x)).abs().mean() for each in (attacked, bp.build(f"denoiser('{tmp_path}')")(attacked))
    )
    assert after < 0.9 * before


def test_the_denoiser_has_the_papers_size():
    from bandprobe.networks.convolutional import UNet

    assert sum(weight.numel() for weight in UNet(3, 64).parameters()) == pytest.approx(11.03e6, rel=1e-3)


def test_the_grey_path_trains_detects_and_purifies(tmp_path):
    shape = (1, 12, 12)
    net, (x, y) = trained_net(shape=shape), patterns(400, 1, shape=shape)
    bp.train("pixelcnn(16, 1, 3)", x, tmp_path, epochs=3)
    found = bp.detect(net, patterns(60, shape=shape), f"pixelcnn('{tmp_path}')", bp.Threat(0.15), attacks=["fgsm"])
    assert found.auc["noise"] > 0.9
    defense, noisy = (
        bp.build(f"pixeldefend(weights='{tmp_path}')"),
        bp.craft(net, (x[:8], y[:8]), bp.Threat(0.05), attack="noise"),
    )
    assert (defense.bits_per_dim(defense(noisy)) < defense.bits_per_dim(noisy)).all()


def test_shipped_weights_are_small_and_have_cards():
    assert len(shipped_names()) == 6 and sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 15e6
    for name in shipped_names():
        card = load_tensors(locate(f"builtin:{name}"))[1]["card"]
        assert card["command"].startswith("bandprobe train") and card["measured"]["test_images"] == 10_000


@pytest.mark.parametrize(
    ("name", "clean", "robust"),
    [("standard", 0.86, 0), ("mixup", 0.86, 0), ("pgd", 0.66, 0.3), ("interpolated", 0.66, 0.28)],
)
def test_shipped_classifiers_on_500_test_images(name, clean, robust, reference):
    data = reference.images("cifar10_test", 500)
    result = bp.evaluate(f"builtin:cifar10-{name}", data, bp.Threat(8 / 255), attack="pgd(20)")
    assert result.clean_accuracy >= clean and (
        result.robust_accuracy >= robust if robust else result.robust_accuracy < 0.03
    )


@pytest.mark.parametrize("defense", ["denoiser", "pixeldefend"])
def test_shipped_defenses_beat_the_bare_model_against_an_attacker_who_ignores_them(defense, reference):
    data, model = reference.images("cifar10_test", 48), "builtin:cifar10-standard"
    assert (
        bp.evaluate(model, data, bp.Threat(8 / 255), defense=defense, attack="pgd(10)", adaptive=False).robust_accuracy
        > 0.2
    )
