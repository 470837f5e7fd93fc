import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NET, Wrapped, patterns, snapshot, trained_net
from scipy.fft import dctn
from torch.distributions import Categorical

import bandprobe as bp
from bandprobe.core.fingerprints import row_digests
from bandprobe.core.randomness import Draws
from bandprobe.networks.weights import SHIPPED, load_tensors, locate, shipped_names
from bandprobe.tasks.training import loop
from bandprobe.tasks.training.augmentation import with_fourier_noise
from bandprobe.tasks.training.contract import Job, Trainee
from bandprobe.tasks.training.hardening import before_and_after
from bandprobe.tasks.training.optimizers import hardening_rate

DATA = patterns(128, 1)
QUICK = {"epochs": 6, "batch_size": 32, "flip": False}


def weights(folder):
    return load_tensors(locate(folder))[0]


@pytest.mark.parametrize("recipe", ["standard", "mixup", "adversarial", "trades", "interpolated"])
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
    [
        ("interpolated(width=4)", None),
        ("standard", NET),
        ("trades", NET),
        ("pixelcnn(8, 1, 2)", None),
        ("denoiser(width=2)", NET),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(recipe, model, tmp_path, monkeypatch):
    options = {"model": model, "epochs": 2, "batch_size": 32, "average": recipe == "trades"}
    wanted = weights(bp.train(recipe, DATA, tmp_path / "whole", **options))
    save = loop._save

    def save_and_stop(*arguments):
        save(*arguments)
        if arguments[-1] == 5:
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
        f"denoiser({guidance}, width=4)", DATA, tmp_path, model=net, threat=threat, epochs=14, batch_size=16, rate=0.2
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
    assert len(shipped_names()) == 8 and sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 20e6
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


def test_hardening_measures_before_and_after_on_images_that_it_did_not_train_on(net, tmp_path, monkeypatch):
    (x, y), seen, threat, augmented = patterns(100, 1), [], bp.Threat(0.04), loop._augmented
    monkeypatch.setattr(loop, "_augmented", lambda images, *rest: seen.append(images) or augmented(images, *rest))
    twice = torch.cat([x, x[:30]]), torch.cat([y, y[:30]])
    change = bp.load_result(bp.train("adversarial", twice, tmp_path, model=net, threat=threat, epochs=3, flip=False))
    trained_on = set(row_digests(torch.cat(seen)).tolist())
    unseen = torch.tensor([each not in trained_on for each in row_digests(x).tolist()])
    assert y[unseen].bincount().tolist() == [5] * 4 and change.summary["images"] == 20
    before, after = (
        bp.evaluate(model, (x[unseen], y[unseen]), threat) for model in (net, bp.load_model(net, weights=tmp_path))
    )
    assert change.difference == pytest.approx(after.robust_accuracy - before.robust_accuracy)
    assert change.summary["parts"][0]["second"] == after.clean_accuracy
    card = json.loads((tmp_path / "card.json").read_text())
    assert card["change"]["p_mean"] == change.p and "--holdout 0.2" in card["command"] and card["batch_size"] == 16

    bp.train("adversarial", twice, tmp_path, model=net, threat=threat, epochs=0.2, holdout=0, overwrite=True)
    assert not (tmp_path / "report.html").exists()


def test_the_hardening_rate_follows_the_scale_of_the_weights():
    def rate(size, *more):
        network = torch.nn.Sequential(torch.nn.Linear(4, 4), *more)
        torch.nn.init.constant_(network[0].weight, size)
        return hardening_rate(network)

    assert [rate(0.001), rate(0.1), rate(0.2), rate(5), rate(0.2, torch.nn.LayerNorm(4))] == [
        5e-4,
        0.003,
        0.006,
        0.01,
        5e-4,
    ]


def test_a_model_that_gives_up_is_not_called_hardened(net, data):
    constant = Wrapped(net, after=lambda logits: 0 * logits + torch.tensor([1.0, 0, 0, 0]))
    change = before_and_after((net, constant), bp.load_data(data), bp.Threat(0.3), False)
    assert change.difference > 0 and change.inconclusive and "collapsed" in [each.code for each in change.findings]


def test_trades_is_the_papers_loss_on_images_that_raise_the_divergence(net, monkeypatch):
    (x, y), found, attacked = patterns(16), [], Job.attacked
    monkeypatch.setattr(Job, "attacked", lambda *given: found.append(attacked(*given)) or found[0])
    model = bp.load_model(Wrapped(net))
    monkeypatch.setattr(model, "train", lambda mode=True: model)
    job = Job(None, (3, 12, 12), 4, model, [], bp.Threat(0.03), bp.build("pgd(5)"), 0)
    loss = bp.build("trades(beta=3)").loss(job, Trainee(net, {}, model), x, y, Draws.of(0, torch.arange(16)))

    def divergence(images):
        return torch.distributions.kl_divergence(*(Categorical(logits=net(each)) for each in (x, images))).mean()

    assert loss.item() == pytest.approx((F.cross_entropy(net(x), y) + 3 * divergence(found[0])).item(), rel=1e-4)
    noise = bp.craft(net, (x, y), bp.Threat(0.03), attack="noise")
    assert (found[0] - x).abs().max() <= 0.03 + 1e-6 and divergence(found[0]) > 5 * divergence(noise)


def test_the_average_is_that_of_the_weights_along_the_way(tmp_path, monkeypatch):
    history = []
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_save", lambda _, network, *rest: history.append(network.head.weight.detach().clone()))
    kept = weights(bp.train("standard(width=4)", DATA, tmp_path, epochs=5, batch_size=32, average=True))["head.weight"]
    wanted = torch.stack(history[:4]).mean(0)
    for later in history[4:]:
        wanted = 0.75 * wanted + 0.25 * later
    assert len(history) == 20 and torch.allclose(kept, wanted, atol=1e-6) and not torch.allclose(kept, history[-1])


def test_fourier_noise_fills_one_octave_and_is_measured_under_corruptions(net, tmp_path):
    grey = torch.full((200, 1, 32, 32), 0.5)
    noise = with_fourier_noise(grey, Draws.of(0, torch.arange(200)), 0.05) - grey
    sizes = noise.square().mean((1, 2, 3)).sqrt()
    assert 70 < (sizes > 0).sum() < 130 and 0.045 < sizes.max() <= 0.05
    shells = np.maximum(*np.mgrid[:32, :32])
    used = [shells[np.abs(dctn(each[0].numpy(), norm="ortho")) > 1e-5] for each in noise[sizes > 0.005]]
    assert all(each.max() < 2 * each.min() for each in used)
    assert min(map(min, used)) == 2 and max(map(max, used)) > 24
    bp.train("standard", DATA, tmp_path, model=net, fourier_noise=0.1, epochs=1)
    assert "corruptions" in bp.load_result(tmp_path).verdict


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("standard", {"holdout": 1}, "below 1"), ("standard", {"holdout": 0.1, "test": DATA}, "Leave out one"),
        ("standard", {"fourier_noise": 8}, "from 0 to 1"), ("pixelcnn", {"fourier_noise": 0.1}, "no classifier"),
        ("trades", {"attack": "square"}, "such as pgd"), ("adversarial", {"threat": bp.Threat()}, "with a budget"),
    ],
)  # fmt: skip
def test_bad_options_are_refused_before_anything_is_written(recipe, options, message, tmp_path):
    with pytest.raises(bp.InputError, match=message):
        bp.train(recipe, DATA, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_training_with_the_earlier_defaults_is_still_known(net, tmp_path):
    options = {"model": net, "epochs": 1, "threat": bp.Threat(0.02)}
    bp.train("adversarial", DATA, tmp_path, batch_size=256, holdout=0, rate=5e-4, **options)
    record = json.loads((tmp_path / "run.json").read_text())
    older = {key: record[key] for key in record.keys() - {"average", "fourier_noise", "holdout"}}
    (tmp_path / "run.json").write_text(json.dumps(older))
    before = weights(tmp_path)
    after = weights(bp.train("adversarial", DATA, tmp_path, **options))
    assert all(torch.equal(before[name], after[name]) for name in before)
    with pytest.raises(bp.InputError, match="differs in: average"):
        bp.train("adversarial", DATA, tmp_path, average=True, **options)
