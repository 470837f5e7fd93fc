import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, patterns, trained_net
from torch import nn

import bandprobe as bp
from bandprobe.core.registry import components

pytestmark = pytest.mark.filterwarnings("ignore:The model is far from linear")
mixup_inference = components("defense")["mixup_inference"]


def spied(net):
    """Everything that the network is asked about, to recover the draws."""
    seen = []
    return seen, net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))


def naive_post_average(net, x, directions, radius):
    total = net(x).softmax(1)
    for direction in directions:
        for t in (-1, -2 / 3, -1 / 3, 1 / 3, 2 / 3, 1):
            total = total + net(x + t * radius * direction / direction.norm()).softmax(1)
    return total / (6 * len(directions) + 1)


def test_random_post_averaging_equals_the_formula(net, data):
    x, (seen, hook) = data[0][:1], spied(net)
    averaged = bp.defend(net, "post_average(directions=5, radius=0.05)")(x).softmax(1)
    hook.remove()
    assert sum(map(len, seen)) == 31
    directions = seen[-1] - x
    assert directions.square().mean((1, 2, 3)).sqrt() == pytest.approx([0.05] * 5, rel=1e-4)
    torch.testing.assert_close(averaged, naive_post_average(net, x, directions, 0.05 * x.numel() ** 0.5))


def test_approx_post_averaging_equals_the_formula(net, data):
    x = data[0][:1].requires_grad_()
    outputs = net(x)[0]
    nearest = (outputs.abs() / net[-1].weight.norm(dim=1)).argsort()[:2]
    directions = [torch.autograd.grad(outputs[unit].abs(), x, retain_graph=True)[0] for unit in nearest]
    wanted = naive_post_average(net, x, directions, 0.02 * x.numel() ** 0.5)
    averaged = bp.defend(net, "post_average(approx, directions=2, radius=0.02)")(x).softmax(1)
    torch.testing.assert_close(averaged, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each[0, 1], x)[0] for each in (averaged, wanted)))


def test_post_averaging_damps_high_frequencies():
    def amplitude_left(frequency):
        wave = Apply(lambda x: 0.5 + 0.4 * torch.sin(frequency * x.flatten(1)) * torch.tensor([1, -1]))
        averaged = bp.defend(wave, "post_average(radius=0.1)")(torch.linspace(0, 1, 400).view(-1, 1, 1, 1))
        return float((averaged.softmax(1)[:, 0] - 0.5).abs().max() / 0.4)

    assert amplitude_left(2) > 0.95 and amplitude_left(25) < 0.15


@pytest.mark.parametrize("mode", ["pl", "ol"])
def test_mixup_inference_equals_the_formula(net, data, mode):
    (pool, labels), x = patterns(20, 3), data[0][1:2]
    guarded = bp.defend(net, mixup_inference(mode, (pool, labels), lam=0.6, draws=40))
    guarded(x)
    seen, hook = spied(net)
    averaged = guarded(x).softmax(1)
    hook.remove()
    distances, partners = torch.cdist(((seen[-1] - 0.6 * x) / 0.4).flatten(1).double(), pool.flatten(1).double()).min(1)
    assert len(partners) == 40 and distances.max() < 1e-4
    assert set(labels[partners].tolist()) == ({1} if mode == "pl" else {0, 2, 3})
    torch.testing.assert_close(
        averaged[0], sum(net(0.6 * x + 0.4 * pool[each]).softmax(1)[0] for each in partners) / 40
    )


def test_combined_returns_the_plain_prediction_below_its_threshold(net, data):
    x, pool = data[0], patterns(20, 3)
    shut, opened = (bp.defend(net, mixup_inference("combined", pool, threshold=each), seed=0) for each in (1, -1))
    torch.testing.assert_close(shut(x).softmax(1), net(x).softmax(1))
    torch.testing.assert_close(opened(x), bp.defend(net, mixup_inference("ol", pool, lam=0.4, draws=15), seed=0)(x))


def test_combined_is_attacked_on_both_branches(net, data):
    result = bp.evaluate(
        net, data, bp.Threat(0.03), defense=mixup_inference("combined", patterns(20, 3)), attack="pgd(3)"
    )
    assert [stage["name"][-9:] for stage in result.summary["stages"][2:4]] == ["PL branch", "OL branch"]


def test_a_pool_needs_every_class_and_may_be_a_folder(net, data, folder):
    x, y = patterns(20, 3)
    with pytest.raises(bp.InputError, match="no image of class 2"):
        bp.evaluate(net, data, bp.Threat(0.1), defense=mixup_inference("ol", (x[y != 2], y[y != 2])))
    assert torch.equal(bp.defend(net, f"mixup_inference(pl, pool='{folder}')")(x).argmax(1), y)


def test_a_model_that_is_far_from_linear_is_warned_about(net, data):
    sharp, soft = (nn.Sequential(net, Apply(lambda z, scale=scale: z * scale)) for scale in (100, 0.05))
    for model, warned in ((sharp, True), (soft, False)):
        result = bp.evaluate(model, data, bp.Threat(0.01), attack="noise", defense=mixup_inference("ol", data, draws=2))
        assert any("far from linear" in warning for warning in result.warnings) == warned


def test_memory_does_not_grow_with_the_draws_and_the_gradient_is_exact():
    net, x = trained_net().double(), patterns(64)[0].double().requires_grad_()

    def saved_bytes(draws):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: sizes.append(saved.nbytes) or saved, lambda saved: saved
        ):
            bp.defend(net, f"gaussian_noise(draws={draws})")(x)
        return sum(sizes)

    assert saved_bytes(200) < saved_bytes(4) / 2
    seen, hook = spied(net)
    loss = F.cross_entropy(bp.defend(net, "gaussian_noise(draws=20)")(x), torch.zeros(64).long())
    noises = torch.cat(seen).view(20, *x.shape) - x.detach()
    hook.remove()
    naive = -torch.stack([net(x + noise).softmax(1)[:, 0] for noise in noises]).mean(0).log().mean()
    torch.testing.assert_close(*(torch.autograd.grad(each, x)[0] for each in (loss, naive)))
