"""What holds for every attack, band and defence in the registry."""

import pytest
import torch
from helpers import patterns, size_of, snapshot, tiny_diffusion, trained_net

import bandprobe as bp
from bandprobe.core.registry import components

QUICK = {"pgd": "pgd(4)", "apgd": "apgd(8)", "square": "square(20)", "cw": "cw(8, 2)", "deepfool": "deepfool(4)"}
QUICK |= {"simba": "simba(40)", "boundary": "boundary(40)", "vmi": "vmi(3, samples=2)", "ssa": "ssa(3, samples=2)"}
QUICK |= {"bsr": "bsr(3, samples=2)"}
QUICK |= {"combine": "combine([ni, di, ti(size=3), si(scales=2)], 3)"}
QUICK |= {"fmn": "fmn(12)", "fab": "fab(3, 2)", "shortest": "shortest(4)"}
ATTACKS = [QUICK.get(name, name) for name in components("attack") if name != "images"]
OPTIONS = {"blur": "1", "ring": "2, 6", "equal_ring": "1, 2"}
BANDS = [f"{name}({OPTIONS.get(name, 5)})" for name in components("band") if name != "mask"]
SHAPE = (3, 12, 12)


def defense_named(name):
    if name == "mixup_inference":
        return components("defense")[name](pool=patterns(16, 5), draws=3)
    if name == "diffusion":
        return components("defense")[name](tiny_diffusion(), t=10, steps=2)
    options = {"pixeldefend": "(any_size=true)", "denoiser": "(any_size=true)", "post_average": "(directions=2)"}
    options["smoothing"] = "(0.1, draws=12)"
    return bp.build(name + options.get(name, ""), "defense")


def edgy(count, shape=SHAPE):
    x, y = patterns(count, shape=shape)
    return (3 * x.double() - 1).clamp(0, 1), y


def check_budget(crafted, x, threat, may_give_up=False):
    sizes = size_of(crafted - x, threat.norm)
    assert crafted.shape == x.shape and crafted.min() >= 0 and crafted.max() <= 1
    assert sizes.max() <= threat.eps * (1 + 1e-9) and (may_give_up or sizes.max() > threat.eps / 20)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.0), ("l1", 6.0), ("l0", 5)])
def test_every_attack_holds_the_budget_in_every_band(attack, norm, eps):
    if norm == "l0" and "fab" in attack:
        with pytest.raises(bp.InputError, match="Use fmn"):
            bp.evaluate(trained_net(), patterns(4), bp.Threat(eps, norm), attack=attack)
        return
    shape = (2, 7, 10)
    net, (x, y) = trained_net(shape=shape).double(), edgy(4, shape)
    for number, band in enumerate(
        [None] * 3 if norm == "l0" or "fab" in attack else [None, *BANDS[:: 4 if norm == "l1" else 1]]
    ):
        threat = bp.Threat(eps, norm, band, strict=number % 2 == 1 and attack != "auto")
        result = bp.evaluate(net, (x, y), threat, attack=attack, targets="random" if number % 3 == 2 else None)
        # An attack that looks for a distance returns the clean image if it finds none.
        check_budget(result.adversarial, x, threat, may_give_up=bp.build(attack).own_budget and number > 0)
        assert torch.equal(result.robust.bool(), (net(result.adversarial).argmax(1) == y) & (net(x).argmax(1) == y))
        assert not threat.strict or result.leak.max() < 1e-3


@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_ignores_the_batch_size_and_leaves_the_model_alone(attack):
    net, data = trained_net().double().train(), edgy(6)
    before = snapshot(net)
    threat = bp.Threat(0.1, band=None if "fab" in attack else "low(6)")
    one, many = (bp.evaluate(net, data, threat, attack=attack, batch_size=size).adversarial for size in (2, 5))
    torch.testing.assert_close(one, many, atol=1e-9, rtol=0)
    assert snapshot(net) == before


@pytest.mark.parametrize("name", components("defense"))
@pytest.mark.filterwarnings("ignore:The model is far from linear")
def test_every_defense_is_attacked_within_the_budget_at_any_batch_size(name):
    net, (x, y), calls = trained_net().double(), edgy(4), []
    net.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    before, threat, results = snapshot(net), bp.Threat(0.2, band="low(8)"), []
    for size in (3, 64):
        results.append(
            bp.evaluate(net, (x, y), threat, attack="pgd(3)", defense=defense_named(name).double(), batch_size=size)
        )
        assert max(calls) <= size
    check_budget(results[0].adversarial, x, threat)
    torch.testing.assert_close(results[0].adversarial, results[1].adversarial, atol=1e-9, rtol=0)
    assert torch.equal(results[0].robust, results[1].robust)
    assert results[0].robust_accuracy < results[0].clean_accuracy
    assert snapshot(net) == before


@pytest.mark.parametrize("name", components("defense"))
@pytest.mark.filterwarnings("ignore:The model is far from linear")
def test_every_defense_deploys_and_is_as_random_as_it_says(name, net, data):
    defense, x = defense_named(name), data[0]
    fresh, seeded = bp.defend(net, defense), bp.defend(net, defense, seed=1)
    with torch.inference_mode():
        assert torch.equal(fresh(x), fresh(x)) != defense.random
        assert torch.equal(seeded(x), seeded(x))
        assert not torch.allclose(fresh(x)[:, :4].softmax(1), net(x).softmax(1), atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(
    "spec", [*ATTACKS, *BANDS, *sorted(components("defense").keys() - {"mixup_inference", "diffusion"}), "jpeg(50)"]
)
def test_specs_round_trip(spec):
    component = bp.build(spec)
    again = bp.build(component.spec)
    assert again.spec == component.spec and type(again) is type(component)
    assert isinstance(component, torch.nn.Module) or again == component
