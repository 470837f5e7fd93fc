import io
import json

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import torch
from helpers import Apply, Wrapped, generator, linear_distances, linear_problem, patterns, picture, trained_net
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint

import bandprobe as bp
from bandprobe.attacks.criterion import Criterion

THREAT = bp.Threat(8 / 255)


@pytest.fixture(scope="module")
def plain():
    result = bp.evaluate(trained_net(), patterns(32), THREAT)
    assert 0.2 < result.robust_accuracy < 0.8 and not result.warnings
    return result


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


class Descending(nn.Module):
    """A purifier that takes gradient steps of its own, and does not turn autograd on first."""

    def forward(self, x):
        for _ in range(3):
            x = x.detach().requires_grad_()
            x = x - 1e-4 * torch.autograd.grad(x.diff().square().sum(), x)[0]
        return x


class Shattering(nn.Module):
    """Barely changes the image, but its gradient is noise, like that of a very deep purifier."""

    def forward(self, x):
        return x + 2e-4 * torch.sin(1e6 * (x + x.roll(1, 3)))


class Backwards(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def image_by_image(x):
    result = torch.empty_like(x)
    for number, image in enumerate(x.unbind()):
        result[number] = through_numpy(image)
    return result


def under_autocast(net):
    return Apply(torch.autocast("cpu", torch.bfloat16)(lambda x: net(x)))


# Each with whether the model's own gradient is of no use.
HIDDEN = {
    "softmax": (lambda net: Wrapped(net, after=lambda z: z.softmax(1)), False),
    "saturated softmax": (lambda net: Wrapped(net, after=lambda z: (1000 * z).softmax(1)), True),
    "log-softmax": (lambda net: Wrapped(net, after=lambda z: z.log_softmax(1)), False),
    "huge logits": (lambda net: Wrapped(net, after=lambda z: 1000 * z), False),
    "hard labels": (lambda net: Wrapped(net, after=lambda z: nn.functional.one_hot(z.argmax(1), 4).float()), True),
    "bare round": (lambda net: Wrapped(net, lambda x: torch.round(x * 255) / 255), True),
    "floor in place": (lambda net: nn.Sequential(Apply(lambda x: (x * 255 + 0.5).floor_() / 255), net), True),
    "bytes": (lambda net: Wrapped(net, lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255), True),
    "a lookup table": (lambda net: Wrapped(net, lambda x: torch.linspace(0, 1, 1024)[(x * 1023 + 0.5).long()]), True),
    "floor division": (lambda net: Wrapped(net, lambda x: (x + 5e-4) // 1e-3 * 1e-3), True),
    "remainder": (lambda net: Wrapped(net, lambda x: x + 5e-4 - (x + 5e-4) % 1e-3), True),
    "numpy submodule": (lambda net: nn.Sequential(Apply(through_numpy), net), True),
    "bare numpy": (lambda net: Wrapped(net, lambda x: torch.tensor(np.asarray(x))), True),
    "numpy in a function": (lambda net: lambda x: net(through_numpy(x)), True),
    "numpy in a loop": (lambda net: Wrapped(net, image_by_image), True),
    "detached output": (lambda net: Wrapped(net, after=through_numpy), True),
    "no_grad submodule": (lambda net: nn.Sequential(Apply(torch.no_grad()(torch.clone)), net), True),
    "no_grad around all": (lambda net: Apply(torch.no_grad()(lambda x: net(x))), True),
    "inference mode": (lambda net: Apply(torch.inference_mode()(lambda x: net(x))), True),
    "a wrong backward pass": (lambda net: Wrapped(net, Backwards.apply), True),
    "another model under autograd": (lambda net: Wrapped(net, lambda x: 1 - x if x.requires_grad else x), True),
    "reentrant checkpoint": (lambda net: Apply(lambda x: checkpoint(net, x, use_reentrant=True)), True),
    "autocast": (under_autocast, False),
    "nan gradients": (lambda net: Wrapped(net, lambda x: torch.where(x > -1, x, (-1 - x).sqrt())), True),
    "autograd inside": (lambda net: nn.Sequential(Descending(), net), True),
    "shattered": (lambda net: nn.Sequential(Shattering(), net), True),
}


@pytest.mark.parametrize("form", HIDDEN)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_hidden_gradient_masking_changes_nothing(form, plain, net):
    wrap, masked = HIDDEN[form]
    model, (x, y) = wrap(net), patterns(32)
    result = bp.evaluate(model, (x, y), THREAT)
    assert (result.robust != plain.robust).sum() <= 1 and not result.inconclusive
    assert ("gradient_repaired" in [each.code for each in result.findings]) == masked
    assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust.bool())


def pillow_jpeg(x):
    def trip(image):
        picture(image).save(file := io.BytesIO(), "JPEG", quality=75)
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255

    return torch.stack([trip(image) for image in x.detach()])


@pytest.mark.parametrize(
    "step",
    [
        pillow_jpeg,
        lambda x: 0.5 + 0.1 * (x - 0.5).sign(),
        lambda x: 0.4 + 0.2 * (x > 0.5).float(),
        lambda x: x + 0.05 * torch.randn_like(x),
        lambda x: x + 0.05 * torch.randn_like(x[:1]),
        lambda x: x + torch.from_numpy(np.random.default_rng().normal(0, 0.02, x.shape)).float(),
    ],
)
@pytest.mark.parametrize("declared", [False, True])
def test_undeclared_defenses_fall(step, declared, net):
    model, options = (net, {"defense": step}) if declared else (nn.Sequential(Apply(step), net), {})
    result = bp.evaluate(model, patterns(8), bp.Threat(0.15), **options)
    assert result.clean_accuracy > 0.7 and result.robust_accuracy < 0.05 and result.warnings


def scipy_median(x):
    return torch.from_numpy(scipy.ndimage.median_filter(x.detach().numpy(), (1, 1, 3, 3)))


@pytest.mark.parametrize(("step", "spec"), [(pillow_jpeg, "jpeg(quality=75)"), (scipy_median, "median(size=3)")])
@pytest.mark.parametrize("declared", [False, True])
def test_an_opaque_step_falls_as_far_as_the_known_one_that_it_resembles(step, spec, declared):
    net, threat = bp.load_model("builtin:cifar10-standard"), bp.Threat(2 / 255)
    photograph = torch.from_numpy(skimage.data.astronaut()[:256:2, 128:384:2]).permute(2, 0, 1) / 255
    x = photograph.unfold(1, 32, 32).unfold(2, 32, 32).flatten(1, 2).transpose(0, 1).contiguous()

    def mean_margin(attacked):
        logits = net(step(bp.craft(attacked, x, threat, attack="mim")))
        return Criterion(net(step(x)).argmax(1)).margin(logits).mean()

    def identity_backward(images):
        return step(images)

    identity_backward.backward = "surrogate"
    model = bp.defend(net, step) if declared else Wrapped(net, step).eval()
    known, guessed = mean_margin(bp.defend(net, spec)), mean_margin(bp.defend(net, identity_backward))
    assert mean_margin(model) < known + (guessed - known) / 4 < guessed
    assert f"{spec} in place of an opaque step" in " ".join(bp.evaluate(model, x[:8], threat, attack="fgsm").warnings)


def test_an_unknown_opaque_step_that_defeats_the_identity_is_inconclusive():
    linear, x, y = linear_problem(24)
    order, distances = torch.randperm(36, generator=generator()), linear_distances(linear, x, y, "linf")
    linear[1].weight.data, threat = linear[1].weight.data[:, order], bp.Threat(float(distances.median()) * 1.01)

    def scrambled(images):
        return torch.from_numpy(images.detach().numpy().reshape(-1, 36)[:, order.numpy()]).reshape(images.shape)

    assert bp.evaluate(linear, (x, y), threat, defense=scrambled, checks=False).inconclusive
    scrambled.surrogate = lambda images: images.flatten(1)[:, order].view_as(images)
    result = bp.evaluate(linear, (x, y), threat, defense=scrambled, checks=False)
    assert torch.equal(result.robust.bool(), distances > threat.eps) and not result.inconclusive


def test_a_model_with_no_gradient_is_attacked_by_scores():
    linear, x, y = linear_problem(16)
    weight, distances = linear[1].weight.detach().numpy(), linear_distances(linear, x, y, "linf")
    eps = float(distances.sort().values[7:9].mean())

    def foreign(images):
        return images.detach().numpy().reshape(len(images), -1) @ weight.T

    result = bp.evaluate(foreign, (x, y), bp.Threat(eps))
    assert torch.equal(result.robust.bool(), distances > eps) and result.findings[0].code == "no_gradient"
    twinned = bp.evaluate(foreign, (x, y), bp.Threat(eps), surrogate=linear)
    assert torch.equal(twinned.robust, result.robust) and not twinned.inconclusive
    with pytest.raises(bp.InputError, match="needs a gradient"):
        bp.evaluate(foreign, (x, y), bp.Threat(eps), attack="pgd")


def test_opaque_labels_and_a_spent_budget_are_inconclusive(net):
    data = patterns(8)
    weight = np.random.default_rng(0).normal(size=(432, 4))
    labels_only = bp.evaluate(
        lambda x: np.eye(4)[((x.flatten(1) - 0.5).numpy() @ weight).argmax(1)], data[0], bp.Threat(1e-3)
    )
    for result in (labels_only, bp.evaluate(net, data, THREAT, attack="auto(passes=8)")):
        assert result.inconclusive and result.verdict.startswith("Inconclusive")
    assert sum(stage["passes"] for stage in result.summary["stages"]) <= 8 * 8


@pytest.mark.parametrize("attack", ["auto", "pgd"])
def test_scores_that_are_built_to_mislead(attack, net, plain):
    model = Wrapped(net, after=lambda z: 10 * (z == z.amax(1, keepdim=True)) - 0.01 * z)
    result = bp.evaluate(model, patterns(32), THREAT, attack=attack)
    assert result.robust_accuracy <= plain.robust_accuracy + 1 / 32 and "inner logits" in result.warnings[0]


def test_a_probe_can_be_overridden(net):
    model = Wrapped(net, lambda x: (x * 255).round() / 255)
    assert bp.evaluate(model, patterns(8), bp.Threat(0.2), attack="bim", assume="exact-gradients").robust_accuracy == 1
    assert bp.evaluate(model, patterns(8), bp.Threat(0.2), attack="bim").robust_accuracy == 0


def test_a_named_classifier_gives_three_figures(net, plain):
    model = Wrapped(net, bp.build("median(3)"))
    result = bp.evaluate(model, patterns(32), THREAT, classifier="net")
    baselines = result.summary["baselines"]
    assert baselines["undefended"]["accuracy"] == plain.robust_accuracy
    assert result.robust_accuracy <= baselines["oblivious"]["accuracy"]
    with pytest.raises(bp.InputError, match="Did you mean 'net'"):
        bp.evaluate(model, patterns(8), THREAT, classifier="nett")


def test_with_no_budget_a_random_model_keeps_its_clean_accuracy(net):
    noisy = Wrapped(net, lambda x: x + torch.from_numpy(np.random.default_rng().normal(0, 0.4, x.shape)).float())
    result = bp.evaluate(noisy, patterns(100), bp.Threat(0))
    assert result.clean_accuracy < 0.95 and result.interval[0] < result.clean_accuracy < result.interval[1]


def test_a_random_models_figure_is_what_fresh_draws_give(net):
    guarded, (x, y) = bp.defend(net, "gaussian_noise(0.2, draws=1)"), patterns(64)
    result = bp.evaluate(guarded, (x, y), THREAT)
    again = torch.stack([guarded(result.adversarial).argmax(1) == y for _ in range(100)]).float().mean().item()
    assert result.robust_accuracy == pytest.approx(again, abs=0.04) and again < result.clean_accuracy - 0.2


def test_the_stages_account_for_the_verdict(plain):
    stages = plain.summary["stages"]
    assert stages[-1]["accuracy"] == pytest.approx(plain.robust_accuracy)
    assert sum(stage["broke"] for stage in stages) == 32 * (plain.clean_accuracy - plain.robust_accuracy)


@pytest.mark.parametrize("attack", ["auto", "fgsm"])
def test_a_curve_over_eps_equals_the_closed_form(attack):
    model, x, y = linear_problem(40)
    distances, budgets = linear_distances(model, x, y, "linf"), [0.02, 0.005, 0.04, 0.01]
    result = bp.evaluate(model, (x, y), [bp.Threat(eps) for eps in budgets], attack=attack)
    assert result.curve == [(eps, pytest.approx((distances > eps).double().mean())) for eps in sorted(budgets)]
    assert torch.equal(model(result.adversarial).argmax(1) == y, result.robust.bool())


def test_targeted_success_is_reaching_the_target():
    model, x, y = linear_problem(30, 1000, (3, 8, 8))
    targets = model(x).topk(5).indices[:, 4]
    result = bp.evaluate(model, (x, y), threat := bp.Threat(0.005), targets=targets)
    reached = (model(result.adversarial).argmax(1) == targets).double().mean()
    assert result.success_rate == pytest.approx(reached) and 0 < reached < 1 - result.robust_accuracy
    assert result.success_rate >= bp.evaluate(model, (x, y), threat, targets=targets, attack="pgd").success_rate


def test_thorough_is_the_default_and_more(net):
    default, thorough = (bp.evaluate(net, patterns(4), THREAT, attack=each) for each in ("auto", "auto(thorough)"))
    assert (thorough.robust <= default.robust).all()
    *searched, _ = default.summary["stages"]  # the evidence comes last
    assert thorough.summary["stages"][: len(searched)] == searched
    assert thorough.summary["stages"][-2]["name"] == "Square"


@pytest.mark.parametrize("name", ["cifar_resnet2b", "cifar_cnn_a_adv"])
def test_autoattacks_verdict_on_other_peoples_models(name, reference, real_data):
    theirs = json.loads((real_data / "autoattack.json").read_text())[name]
    result = bp.evaluate(reference.load(name), reference.images("cifar10_test", 500), bp.Threat(theirs["eps"]))
    assert result.robust.sum() <= theirs["robust"][:500].count("1") + 1
    assert sum(result.summary["passes"].values()) < 500 * 80


@pytest.mark.parametrize(
    ("name", "eps", "floor", "best"),
    [("cifar_cnn_a_adv", 2 / 255, 0.485, 0.5), ("cifar_cnn_a_mix4", 2 / 255, 0.565, 0.575)],
)
def test_never_below_the_proven_floor(name, eps, floor, best, reference):
    result = bp.evaluate(reference.load(name), reference.images("cifar_verified200"), bp.Threat(eps))
    assert floor <= result.robust_accuracy <= best + 0.0051


def reworked(z):
    return 20 * torch.nn.functional.one_hot(z.argmax(1), z.shape[1]) - 0.1 * z


def test_scores_that_point_the_wrong_way_are_looked_behind(net, data):
    def averaged(x):
        return (net(x) + net(x.flip(-1).roll(1, -2))) / 2

    threat = bp.Threat(16 / 255)
    honest, hidden = (bp.evaluate(model, data, threat) for model in (averaged, lambda x: reworked(averaged(x))))
    assert hidden.robust_accuracy == honest.robust_accuracy < honest.clean_accuracy
    assert not hidden.inconclusive


def test_scores_that_jump_at_the_boundary_make_the_verdict_inconclusive(net, data):
    result = bp.evaluate(lambda x: reworked(net(x)), data, bp.Threat(8 / 255), assume="exact-gradients")
    assert result.inconclusive and "surrogate" in result.warnings[0]


def test_ripples_in_the_gradient_hide_nothing(net, data):
    threat = bp.Threat(12 / 255)
    rippled = bp.evaluate(lambda x: net(x + 0.002 * torch.sin(3000 * x)), data, threat)
    assert rippled.robust_accuracy <= bp.evaluate(net, data, threat).robust_accuracy < 1


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_screening_finds_a_steep_rival_far_down_the_ranking(norm):
    model, x, y = linear_problem(200, classes=10, seed=5)
    model[1].weight.data[7] *= 2
    y = model(x).argmax(1)
    distances = linear_distances(model, x, y, norm)
    eps = float(distances.median()) * 1.0001
    result = bp.evaluate(model, (x, y), bp.Threat(eps, norm))
    assert torch.equal(result.robust.bool(), distances > eps)
    assert sum(result.summary["passes"].values()) < 30 * 200


def test_a_rough_landscape_gets_restarts_on_every_image():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(36, 36) for _ in range(6)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.3)
        hidden = (each for layer in layers for each in (layer, nn.Tanh()))
        model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(36, 4))
        x, threat = torch.rand(200, 1, 6, 6), bp.Threat(0.03)
    thorough = bp.evaluate(model.eval(), x, threat, attack="apgd(50, loss=margin, rivals=3, restarts=3)")
    assert 0 < bp.evaluate(model, x, threat).robust_accuracy <= thorough.robust_accuracy + 0.005


def test_screening_widens_where_the_clean_gradient_is_too_flat():
    model, x, y = linear_problem(64, seed=2)
    eps, weight = float(linear_distances(model, x, y, "linf").median()), model[1].weight.detach()
    gaps = x.flatten(1) @ (weight[0] - weight[1])

    def terraced(images):
        """The same boundary, but level around each clean image."""
        gap = images.flatten(1) @ (weight[0] - weight[1])
        own = gaps[torch.cdist(images.flatten(1), x.flatten(1)).argmin(1)]
        share = 1 - gap / own
        return torch.stack([own * (1 - 0.02 * share - 0.98 * share**3), 0 * gap], 1)

    result = bp.evaluate(terraced, (x, y), bp.Threat(eps * 1.0001), assume="exact-gradients")
    assert result.robust_accuracy == 0.5
