import pytest
import torch
import torch.nn.functional as F
from helpers import linear_distances, linear_problem, patterns, size_of, trained_net
from torch import nn

import bandprobe as bp
from bandprobe.attacks.steppers import checkpoints


@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd(100)", "mim", "apgd", "apgd(loss='dlr')"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_gradient_attacks_reach_a_linear_models_optimum(attack, norm):
    model, x, y = linear_problem()
    slope = (model[1].weight[1 - y] - model[1].weight[y]).detach()
    best = slope.sign() if norm == "linf" else F.normalize(slope)
    crafted = bp.craft(model, (x, y), bp.Threat(0.1, norm), attack=attack)
    torch.testing.assert_close((crafted - x).flatten(1), 0.1 * best, atol=1e-4, rtol=0)


def test_an_l2_attack_in_a_band_follows_the_projected_gradient():
    model, x, y = linear_problem()
    slope = bp.build("low(3)")((model[1].weight[1 - y] - model[1].weight[y]).detach().view_as(x))
    crafted = bp.craft(model, (x, y), bp.Threat(0.1, "l2", "low(3)"), attack="bim")
    torch.testing.assert_close((crafted - x).flatten(1), 0.1 * F.normalize(slope.flatten(1)))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("attack", ["auto", "deepfool", "apgd(30, 'dlr', rivals=9)"])
def test_the_verdict_on_a_linear_model_is_the_closed_form(attack, norm, classes):
    model, x, y = linear_problem(40, classes)
    distances = linear_distances(model, x, y, norm)
    eps = float(distances.sort().values[19:21].mean())
    assert torch.equal(bp.evaluate(model, (x, y), bp.Threat(eps, norm), attack=attack).robust.bool(), distances > eps)


@pytest.mark.parametrize(("norm", "near"), [("linf", 0.95), ("l2", 0.7)])
def test_square_nears_the_closed_form_without_gradients(norm, near):
    model, x, y = linear_problem(30, shape=(1, 10, 10))
    distances = linear_distances(model, x, y, norm)
    eps = float(distances.median())
    result = bp.evaluate(model, (x, y), bp.Threat(eps, norm), attack="square(3000)")
    assert not result.robust[distances < near * eps].any() and result.robust[distances > eps].all()
    assert result.summary["passes"]["backward"] == 0


@pytest.mark.parametrize(("attack", "spare"), [("deepfool", 1.05), ("cw(200)", 1.15)])
def test_minimal_attacks_stop_at_the_nearest_boundary(attack, spare):
    model, x, y = linear_problem(12, 2)
    distances = linear_distances(model, x, y, "l2")
    crafted = bp.craft(model, (x, y), bp.Threat(0.6, "l2"), attack=attack)
    assert (model(crafted).argmax(1) != y).all()
    assert (size_of(crafted - x, "l2") <= spare * distances + 1e-3).all()


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("fgsm", "FGSM", {}),
        ("bim(5)", "BIM", {"alpha": 0.01, "steps": 5}),
        ("mim(5)", "MIFGSM", {"alpha": 0.01, "steps": 5}),
    ],
)
def test_equal_to_torchattacks_in_float64(ours, theirs, options, targeted):
    peer = pytest.importorskip("torchattacks")
    net, (x, y) = trained_net().double(), patterns(8)
    x, targets = (3 * x.double() - 1).clamp(0, 1), (y + 1) % 4
    net[-1].weight.data /= 4  # the peer's cross-entropy loses its gradient on a very confident model
    attack = getattr(peer, theirs)(net, eps=0.05, **options)
    if targeted:
        attack.set_mode_targeted_by_label(quiet=True)
    crafted = bp.craft(net, (x, y), bp.Threat(0.05), attack=ours, targets=targets if targeted else None)
    torch.testing.assert_close(crafted, attack(x, targets if targeted else y), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("ni(5)", "NIFGSM", {}),
        ("ti(5, size=5)", "TIFGSM", {"decay": 1.0, "len_kernel": 5, "diversity_prob": 0.0}),
        ("combine([si, ni], 5)", "SINIFGSM", {}),
    ],
)
def test_transfer_attacks_equal_torchattacks_in_float64(ours, theirs, options):
    peer = pytest.importorskip("torchattacks")
    net, (x, y) = trained_net().double(), patterns(8)
    net[-1].weight.data /= 4
    attack = getattr(peer, theirs)(net, eps=0.05, alpha=0.01, steps=5, **options)
    if theirs == "TIFGSM":
        attack.stacked_kernel = attack.stacked_kernel.double()
    crafted = bp.craft(net, (x.double(), y), bp.Threat(0.05), attack=ours)
    torch.testing.assert_close(crafted, attack(x.double(), y), atol=1e-12, rtol=0)


@pytest.mark.parametrize("attack", ["di(probability=1)", "vmi(samples=4)", "ssa(samples=4)"])
def test_random_transfer_attacks_differ_from_mim_and_still_work(attack, net, data):
    crafted, plain = (bp.craft(net, data, bp.Threat(0.08), attack=each) for each in (attack, "mim"))
    assert not torch.equal(crafted, plain) and (net(crafted).argmax(1) != data[1]).float().mean() > 0.75


@pytest.mark.parametrize("band", [None, "low(3)"])
@pytest.mark.parametrize("attack", ["simba(400)", "boundary(1500)"])
def test_query_attacks_come_within_twice_the_closed_form_and_count_their_queries(attack, band):
    model, x, y = linear_problem(20)
    if band:
        model[1].weight.data = bp.build(band)(model[1].weight.data.view(2, 1, 6, 6)).flatten(1)
        y = model(x).argmax(1)
    distances = linear_distances(model, x, y, "l2")
    eps = 2 * float(distances.median())
    result = bp.evaluate(model, (x, y), bp.Threat(eps, "l2", band), attack=attack)
    assert not result.robust[distances < eps / 2].any() and result.summary["passes"]["backward"] == 0
    assert 20 < result.summary["stages"][0]["passes"] <= 20 * bp.build(attack).queries


def test_apgd_reviews_its_step_where_autoattack_does():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_apgd_is_as_strong_as_autoattacks(net):
    peer = pytest.importorskip("pyautoattack.autopgd_base")
    x, y = patterns(64)
    theirs = peer.APGDAttack(net, n_iter=50, eps=0.03, device="cpu").perturb(x, y)
    left = (net(theirs).argmax(1) == y).float().mean()
    assert 0.1 < left < 0.9
    assert bp.evaluate(net, (x, y), bp.Threat(0.03), attack="apgd(50)").robust_accuracy <= left + 1 / 64


def test_an_ensemble_is_the_mean_of_logits_at_each_models_own_size():
    small, x, y = linear_problem(shape=(1, 4, 4))
    large, x, y = linear_problem(shape=(1, 8, 8), seed=3)
    crafted = bp.craft([large, bp.load_model(small, size=4)], (x, y), bp.Threat(0.1), attack="fgsm")
    x.requires_grad_()
    logits = (large(x) + small(F.interpolate(x, 4, mode="bilinear", antialias=True))) / 2
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, y), x)
    torch.testing.assert_close(crafted, x.detach() + 0.1 * gradient.sign())


def test_a_very_confident_model_does_not_hide_its_gradient(net, data):
    loud = nn.Sequential(net, nn.Linear(4, 4, bias=False))
    loud[1].weight.data = 1e4 * torch.eye(4)
    assert bp.evaluate(loud, data, bp.Threat(0.15), attack="pgd").robust_accuracy == 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_noise_spends_the_budget_and_is_not_called_robustness(net, data, norm):
    result = bp.evaluate(net, data, bp.Threat(0.02, norm), attack="noise")
    torch.testing.assert_close(size_of(result.adversarial - data[0], norm), torch.full((24,), 0.02))
    assert "Robust" not in result.verdict
