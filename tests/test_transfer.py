"""The recipe for transfer, the loss on inner features, and BSR."""

import pytest
import torch
import torch.nn.functional as F
from helpers import generator, linear_problem, patterns, size_of, trained_net
from torch import nn

import bandprobe as bp
from bandprobe.attacks.layers import Bender, Recorder
from bandprobe.attacks.stages import ShuffledBlocks
from bandprobe.attacks.transfer import _warp
from bandprobe.core.randomness import Draws


class Residual(nn.Module):
    """A stem and three blocks, written with in-place calls and no layer for its ReLUs."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.stem, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 4)
            self.layers = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(6))
        self.double()

    def block(self, number, x):
        branch = self.layers[2 * number + 1](F.relu(self.layers[2 * number](x), inplace=True))
        branch += x
        return branch.relu_()

    def lower(self, x, blocks):
        x = self.stem(x).relu()
        for number in range(blocks):
            x = self.block(number, x)
        return x

    def upper(self, x, blocks):
        for number in range(blocks, 3):
            x = self.block(number, x)
        return self.head(x.mean((2, 3)))

    def forward(self, x):
        return self.upper(self.lower(x, 0), 0)


def doubles(count):
    x, y = patterns(count)
    return x.double(), y


def each(value, count=2):
    return torch.full((count,), value, dtype=torch.float64)


@pytest.mark.parametrize(("share", "blocks"), [(0.1, 0), (0.45, 1), (0.7, 2), (1, 3)])
def test_the_layer_is_the_end_of_a_block(share, blocks):
    net, x = Residual(), doubles(2)[0]
    (found,) = Recorder().features(net, x, share).values()
    torch.testing.assert_close(found, net.lower(x, blocks))


def test_each_member_of_an_ensemble_has_its_own_layer():
    nets, x = [Residual(0), Residual(1)], doubles(2)[0]
    found = Recorder().features(lambda images: sum(net(images) for net in nets), x, 0.7)
    torch.testing.assert_close(list(found.values()), [net.lower(x, 2) for net in nets])


def test_the_layer_of_a_transformer_is_its_stream_of_tokens():
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(12, 2, 8, 0.0, batch_first=True, norm_first=True) for _ in "abc")
    x = patterns(2)[0]
    (found,) = Recorder().features(lambda images: nn.Sequential(*blocks)(images[:, 0]).mean(1), x, 0.67).values()
    torch.testing.assert_close(found, blocks[1](blocks[0](x[:, 0])))


def test_the_feature_loss_agrees_with_one_written_for_the_network():
    net, (x, y), eps = Residual(), doubles(4), 0.1
    point = torch.zeros_like(x)
    for _ in range(3):
        images = (x + point).requires_grad_()
        logits = net.upper(0.3 * net.lower(images, 2) + 0.7 * net.lower(x, 2), 2)
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, y), images)
        point = (x + point + eps / 3 * gradient.sign()).clamp(0, 1) - x
    ours, plain = (bp.craft(net, (x, y), bp.Threat(eps), attack=f"bim(3, loss={name})") for name in ("features", "ce"))
    torch.testing.assert_close(ours, x + point)
    assert not torch.allclose(ours, plain)


def test_the_feature_loss_says_where_it_cannot_work(net, data):
    linear, x, y = linear_problem()[:3]
    with pytest.raises(bp.InputError, match="no inner layer"):
        bp.craft(linear, (x, y), bp.Threat(0.1), attack="mim(loss=features)")
    with pytest.raises(bp.InputError, match="averages many passes"):
        bp.craft(net, data, bp.Threat(0.1), attack="mim(loss=features)", defense="gaussian_noise")


def test_bending_changes_the_gradient_as_stated_and_not_the_scores():
    x = torch.randn(2, 6, generator=generator(), dtype=torch.float64).requires_grad_()
    output = Bender({}, each(1), torch.tensor([0.5, 0]), each(0.25)).run(lambda x: x + (2 * x).relu(), x)
    slope = torch.stack([(x[0] / x[0].square().mean().sqrt() / 0.5).sigmoid(), x[1] > 0])
    torch.testing.assert_close(output, x + (2 * x).relu())
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], 1 + 0.25 * 2 * slope)


def test_a_view_of_no_strength_is_the_image_itself():
    x = patterns(3, shape=(3, 7, 10))[0]
    grid = _warp(Draws.of(0, torch.arange(3)), torch.zeros(3, 1, 1, 1), x.shape[1:])
    torch.testing.assert_close(F.grid_sample(x, grid, align_corners=False), x)


@pytest.mark.parametrize(
    ("threat", "options"),
    [
        (bp.Threat(0.05), {}), (bp.Threat(0.8, "l2"), {"targets": "random"}), (bp.Threat(0.05, band="low(5)"), {}),
        (bp.Threat(0.8, "l2", "low(5)", strict=True), {"defense": "jpeg(choice(50, 80))"}),
        (bp.Threat(0.05), {"defense": "gaussian_noise(draws=3)"}),
    ],
)  # fmt: skip
def test_auto_holds_the_budget_at_any_batch_size(threat, options):
    net, (x, y) = trained_net().double(), doubles(5)
    one, many = (bp.craft(net, (x, y), threat, attack="auto(passes=30)", batch_size=n, **options) for n in (3, 64))
    sizes = size_of(many - x, threat.norm)
    assert sizes.max() <= threat.eps * (1 + 1e-9) and sizes.min() > threat.eps / 2
    if "draws" not in options.get("defense", ""):  # a small batch has those passes recomputed, with plain gradients
        torch.testing.assert_close(one, many, atol=1e-9, rtol=0)


@pytest.mark.parametrize("passes", [1, 10, 24, 61, None])
def test_auto_keeps_to_its_passes(net, data, passes):
    attack = "auto" if passes is None else f"auto(passes={passes})"
    result = bp.evaluate(net, data, bp.Threat(0.01), attack=attack, defense="bit_depth(8)", adaptive=False)
    ((spent,),) = [[each["passes"] for each in result.summary["stages"] if each["name"] == attack]]
    assert 0.6 * (passes or 150) <= spent / 24 <= max(2, passes or 150)


@pytest.mark.parametrize("targets", [None, "random"])
def test_auto_fools_its_source_as_often_as_mim(net, targets):
    data, threat = patterns(64), bp.Threat(0.04)
    auto, mim = (
        bp.evaluate(net, data, threat, attack=name, source=trained_net(), targets=targets).success_rate
        for name in ("auto", "mim")
    )
    assert auto >= mim > 0.1


def test_shuffled_blocks_move_every_pixel_once():
    x = torch.arange(1.0, 1 + 9 * 14).view(1, 1, 9, 14).repeat(16, 1, 1, 1)
    draws = Draws.of(0, torch.arange(16))
    shuffled = ShuffledBlocks(1, 3, 0).apply(x, draws)
    assert torch.equal(shuffled.flatten(1).sort().values, x.flatten(1)) and len(shuffled.unique(dim=0)) > 12
    # Neighbours part only at the two cuts of each axis.
    assert ((shuffled.diff(dim=3) != 1).sum(3) <= 2).all() and ((shuffled.diff(dim=2) != 14).sum(2) <= 2).all()


def test_a_single_block_is_rotated_as_torchvision_does_it():
    from torchvision.transforms.functional import rotate

    x, draws = patterns(1, shape=(3, 20, 30))[0], Draws.of(3, torch.arange(1))
    angle = float(2 * draws.uniform(1) - 1) * 24
    assert abs(angle) > 2 and (ShuffledBlocks(1, 1, 24).apply(x, draws) == rotate(x, -angle)).float().mean() > 0.99


def test_a_source_with_another_class_order_makes_the_run_inconclusive(net, data):
    def run(source):
        return bp.evaluate(net, data, bp.Threat(0.01), source=source, attack="fgsm")

    assert [each.code for each in run(lambda x: net(x).roll(1, 1)).findings if each.inconclusive] == ["unlike_source"]
    assert not run(lambda x: 2 * net(x)).inconclusive


def test_files_that_cannot_hold_the_threat_are_refused_or_noted(net, data, tmp_path):
    with pytest.raises(bp.InputError, match="would hold the clean"):
        bp.craft(net, data, bp.Threat(0.9 / 255), attack="fgsm", out=tmp_path / "faint")
    bp.craft(net, data, bp.Threat(1 / 255, band="low(4)", strict=True), attack="fgsm", out=tmp_path / "band")
    assert "saved_outside_band" in (tmp_path / "band/summary.json").read_text()
