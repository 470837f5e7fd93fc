"""Users' own attacks, losses, defences and detectors, and a judge that trusts none of them."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NET, Wrapped, linear_distances, linear_problem, patterns, picture, size_of

import bandprobe as bp
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.problem import Oracle
from bandprobe.core import registry
from bandprobe.core.batching import BatchLimit
from bandprobe.core.randomness import Draws
from bandprobe.threat.norms import L2, Constraint
from bandprobe.threat.region import Region
from bandprobe.threat.threat import NORMS

THREAT = bp.Threat(8 / 255)
PARTS = """
import torch
import torch.nn.functional as F
import bandprobe as bp

def step(model, images, labels, size=0.0):
    images.requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
    return (images + size * gradient.sign()).clamp(0, 1)

class Mirror(torch.nn.Module):
    def __init__(self, model, tau):
        super().__init__()
        self.model, self.tau = model, tau
    def forward(self, images):
        return (1 - self.tau) * self.model(images) + self.tau * self.model(images.flip(3))

class SameMirror(bp.Defense):
    def __init__(self, tau):
        super().__init__()
        self.tau = tau
    def classify(self, inner, images, draws):
        return (1 - self.tau) * inner(images, draws) + self.tau * inner(images.flip(3), draws)

def hinge(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")

def roughness(images, power=2):
    return images.diff().abs().pow(power).mean((1, 2, 3))

@bp.register("defense")
def dimmed_for_a_test(images, by=0.9):
    return images * by
"""


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "parts (1).py").write_text(PARTS)
    yield tmp_path / "parts (1).py"
    for kind, name in list(registry.users_parts):
        del registry.users_parts[kind, name], registry._factories[kind][name]


def codes(result):
    return [each.code for each in result.findings]


class Fixed(bp.Attack):
    """Returns one perturbation, and claims every image."""

    def __init__(self, change):
        self.change = change

    def run(self, problem):
        return bp.Outcome(self.change.expand_as(problem.region.clean), claimed=torch.ones(len(problem), dtype=bool))


@pytest.mark.parametrize(
    "threat",
    [
        bp.Threat(1 / 255),
        bp.Threat(0.1, "l2"),
        bp.Threat(0.5, "l2", "low(4)"),
        bp.Threat(0.02, band="low(4)", strict=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["function", "subclass", "images", "nan"])
def test_the_judge_holds_any_attack_to_the_threat(threat, form, net, data):
    x, change = data[0], torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(0))
    attack = {
        "function": lambda x, y: x + change,
        "subclass": Fixed(change),
        "images": 1 - x,
        "nan": lambda x, y: x / 0,
    }
    result = bp.evaluate(net, data, threat, attack=attack[form])
    assert size_of(result.adversarial - x, threat.norm).max() <= threat.eps * 1.0001 and result.leak.max() <= 1e-3
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1 and "outside_threat" in codes(result)
    assert torch.equal(result.robust.bool(), net(result.adversarial).argmax(1) == data[1])
    assert "Robust accuracy" not in result.verdict


def test_an_image_that_is_claimed_but_right_is_attacked_again():
    linear, x, y = linear_problem(30)
    eps = float(linear_distances(linear, x, y, "linf").median()) * 1.001
    # The attacker sees every label's logit lowered, so it stops too early.
    biased = Wrapped(linear, after=lambda z: z - 0.5 * z.requires_grad * (linear(x).argmax(1)[0] == torch.arange(2)))
    result = bp.evaluate(
        biased, (x[y == y[0]], y[y == y[0]]), bp.Threat(eps), attack="bim(steps=20)", assume="exact-gradients"
    )
    assert torch.equal(result.robust.bool(), (linear_distances(linear, x, y, "linf") > eps)[y == y[0]])
    assert "disputed" in codes(result) and not result.inconclusive


def test_an_attack_that_goes_on_claiming_in_vain_is_inconclusive(net, data):
    assert bp.evaluate(net, data, THREAT, attack=Fixed(torch.zeros(1))).inconclusive


def test_a_torchattacks_object_scores_what_it_does_alone(net, data):
    torchattacks = pytest.importorskip("torchattacks")
    attack = torchattacks.BIM(net, eps=8 / 255, alpha=2 / 255, steps=5)
    wanted = net(attack(*data)).argmax(1) == data[1]
    for given in (attack, "torchattacks:BIM(eps=8/255, alpha=2/255, steps=5)"):
        result = bp.evaluate(net, data, THREAT, attack=given)
        assert torch.equal(result.robust.bool(), wanted) and not result.findings and 0 < wanted.sum() < 24


def test_a_list_of_attacks_gives_the_worst_case_per_image(net, data):
    made = bp.craft(net, data, THREAT, attack="bim")
    halves = [torch.where((torch.arange(24) % 2 == side).view(-1, 1, 1, 1), made, data[0]) for side in (0, 1)]
    alone = [bp.evaluate(net, data, THREAT, attack=each).robust for each in halves]
    both = bp.evaluate(net, data, THREAT, attack=["noise", *halves])
    assert torch.equal(both.robust, torch.minimum(*alone)) and both.robust.sum() < min(map(sum, alone))


def test_images_made_elsewhere_are_paired_by_name(net, data, tmp_path):
    made = (bp.craft(net, data, THREAT, attack="fgsm") * 255).round() / 255
    for number, image in enumerate(made):
        picture(image).save(tmp_path / f"{number}.png")  # which are listed as 0, 1, 10, 11...
    assert torch.equal(bp.evaluate(net, data, THREAT, attack=f"images('{tmp_path}')").adversarial, made)
    with pytest.raises(bp.InputError, match="one for each"):
        bp.evaluate(net, data, THREAT, attack=made[:5])


def test_parts_in_a_file_take_options_wherever_a_spec_does(parts, net, data, npz, cli, tmp_path):
    path, folder = list(sys.path), Path.cwd()
    net, data = net.double(), (data[0].double(), data[1])  # in float32 the cross-entropy saturates
    fgsm = bp.evaluate(net, data, THREAT, attack="fgsm")
    for attack in (f"{parts}:step(size=8/255)", f"fgsm(loss='{parts}:hinge')"):
        torch.testing.assert_close(bp.evaluate(net, data, THREAT, attack=attack).adversarial, fgsm.adversarial)
    mixed = bp.evaluate(lambda x: 0.7 * net(x) + 0.3 * net(x.flip(3)), data, THREAT)
    for defense in ("Mirror(tau=0.3)", "SameMirror(0.3)"):
        assert torch.equal(bp.evaluate(net, data, THREAT, defense=f"{parts}:{defense}").robust, mixed.robust)
    words = (
        "--model",
        NET,
        "--data",
        npz,
        "--eps",
        "0.1",
        "--defense",
        f"{parts}:Mirror(tau=0.1)",
        "--out",
        tmp_path / "d",
    )
    assert cli("detect", *words, "--detector", f"{parts}:roughness(power=1)")[0] == 0
    scores = bp.load_detector(tmp_path / "d", detector=f"{parts}:roughness(power=1)").score(data[0])
    torch.testing.assert_close(scores, data[0].diff().abs().mean((1, 2, 3)))
    assert (path, folder) == (sys.path, Path.cwd())


def test_own_parts_reach_the_workers(parts, net, data, tmp_path):
    bp.register("attack", "nudge")(lambda images, labels, by=0.0: (images + by).clamp(0, 1))
    bp.build(f"{parts}:hinge")
    study = {"data": data, "eps": 0.03, "models": "net", "names": {"net": net}, "shard": 12}
    study |= {"attacks": [[f"{parts}:step(size=0.03)", "nudge(by=0.03)"]]}
    study |= {"defenses": [f"{parts}:Mirror(tau=0.3)", "dimmed_for_a_test(by=0.95)"]}
    together = bp.run(study, tmp_path / "two", workers=2)
    assert not together.failures and together.per_image().equals(bp.run(study, tmp_path / "one").per_image())


def test_a_name_is_registered_once_and_plug_ins_are_found(parts, tmp_path, monkeypatch):
    bp.register("attack", "mine")(lambda images, labels: images)
    for name in ("pgd", "mine"):
        with pytest.raises(bp.InputError, match="already an attack"):
            bp.register("attack", name)(lambda images, labels: images)
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text("[bandprobe]\nplug = plug_for_a_test\n")
    (tmp_path / "plug_for_a_test.py").write_text(PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    assert bp.build("dimmed_for_a_test(by=0.5)")(torch.ones(1)) == 0.5


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda x, y: (x, y), "must return images"),
        (lambda x, y: 1 / 0, "ZeroDivisionError.*test_own_parts.py"),
        (Fixed(torch.zeros(1)).run, "fails"),
        (3, "not an attack"),
        ([], "empty"),
    ],
)
def test_a_bad_attack_is_named(attack, message, net, data):
    with pytest.raises(bp.InputError, match=message):
        bp.evaluate(net, data, THREAT, attack=attack)


@pytest.mark.parametrize("attack", ["auto", "apgd(rivals=2)"])
def test_with_a_reject_output_only_a_wrong_accepted_answer_wins(attack):
    """Against the linear program: can a rival be raised above both the label and the reject output?"""
    from scipy.optimize import linprog

    model, x, _ = linear_problem(40, 4)
    weight, eps = model[1].weight.detach().numpy(), 0.02
    y = model(x)[:, :3].argmax(1)

    def can_win(image, label, rival):
        gaps = weight[[label, 3]] - weight[rival]
        bounds = [(-eps, eps)] * gaps.shape[1] + [(None, None)]
        lead = linprog(
            [0] * gaps.shape[1] + [-1], np.c_[gaps, np.ones(2)], -gaps @ image.flatten().numpy(), bounds=bounds
        )
        return -lead.fun > 0

    won = torch.tensor([any(can_win(a, b, c) for c in {0, 1, 2} - {b}) for a, b in zip(x, y.tolist(), strict=True)])
    result, right = bp.evaluate(model, (x, y), bp.Threat(eps), reject=3, attack=attack), model(x).argmax(1) == y
    assert torch.equal(result.robust.bool(), right & ~won)
    clean, attacked = (result.summary["answers"][state] for state in ("clean", "attacked"))
    assert (clean["right"], clean["rejected"]) == pytest.approx((right.numpy().mean(), 1 - right.numpy().mean()))
    assert attacked["accepted_wrong"] == pytest.approx(won.numpy().mean()) and (won & ~right).any()
    assert result.robust_accuracy > bp.evaluate(model, (x, y), bp.Threat(eps), checks=False).robust_accuracy


def test_the_reject_output_is_no_label_and_no_target():
    model, x, _ = linear_problem(60, 4)
    y = model(x).index_fill(1, torch.tensor([1]), -torch.inf).argmax(1)
    targets = bp.evaluate(model, (x, y), THREAT, reject=1, targets="random", attack="fgsm").columns["target"]
    assert set(targets) == {0, 2, 3} and (targets != y.numpy()).all()
    for reject in (0, 4):
        with pytest.raises(bp.InputError, match="reject"):
            bp.evaluate(model, (x, y), THREAT, reject=reject, checks=False)


def test_a_detection_resumes_and_may_be_inconclusive(net, tmp_path):
    def opaque(images):
        return torch.from_numpy(images.detach().numpy().var((1, 2, 3))).round(decimals=2)

    first, again = (bp.detect(net, patterns(60), "confidence", THREAT, defense="median", out=tmp_path) for _ in "ab")
    assert again.summary["seconds"] == first.summary["seconds"] and bp.load_result(tmp_path).auc == first.auc
    weight = np.random.default_rng(0).normal(size=(432, 4))
    foreign = bp.detect(
        lambda x: (x.flatten(1) - 0.5).numpy() @ weight, patterns(40)[0], opaque, bp.Threat(1e-4), attacks=[]
    )
    assert foreign.inconclusive and foreign.verdict.startswith("Inconclusive")


QUICK = ["fgsm", "pgd(3)", "apgd(6)", "ni(3)", "vmi(2, samples=2)", "ssa(2, samples=2)", "square(20)", "simba(20)"]


@pytest.mark.parametrize("attack", [*QUICK, "boundary(30)", "deepfool(3)", "cw(5, 1)", "noise"])
@pytest.mark.parametrize(
    "threat", [bp.Threat(1), bp.Threat(1, "l2"), bp.Threat(1, band="low(4)", strict=True)], ids=str
)
def test_a_budget_per_row_gives_each_row_what_its_budget_gives_alone(attack, threat):
    model, x, y = linear_problem(3, 3)
    budgets, oracle = [0.01, 0.05, 0.2], Oracle(lambda images, _: model(images), BatchLimit(2))
    region = Region(threat, x, torch.tensor(budgets, dtype=torch.float64))
    problem = bp.Problem(region, Criterion(y), oracle, Draws.of(0, torch.arange(3)), retire=True)
    with torch.no_grad():
        together = bp.build(attack).run(problem).points
        for row, eps in enumerate(budgets):
            alone = replace(problem, region=Region(bp.Threat(eps, threat.norm, threat.band, threat.strict), x))
            torch.testing.assert_close(bp.build(attack).run(alone).points[row], together[row], atol=1e-7, rtol=0)


def test_a_new_norm_is_one_class_and_is_never_taken_for_another(monkeypatch):
    class Doubled(L2):
        title = "twice L2"

        def size(self, change):
            return 2 * super().size(change)

        def project(self, point, eps):
            return super().project(point, eps / 2)

    monkeypatch.setitem(NORMS, "ldoubled", Doubled())
    model, x, y = linear_problem(20)
    distances = linear_distances(model, x, y, "l2")
    threat = bp.Threat(2.01 * float(distances.median()), "doubled")
    assert torch.equal(
        bp.evaluate(model, (x, y), threat, attack="bim(30, 0.1)").robust.bool(), 2 * distances > threat.eps
    )
    with pytest.raises(bp.InputError, match="no moves for the twice L2"):
        bp.evaluate(model, (x, y), threat, attack="square")
    with pytest.raises(TypeError, match="abstract"):
        type("Half", (Constraint,), {"size": L2.size})()
