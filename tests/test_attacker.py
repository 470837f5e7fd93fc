"""`bp.attacker`, and `craft` in a loop."""

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from helpers import Wrapped, patterns, snapshot, trained_net
from torch.nn.utils import prune

import bandprobe as bp
from bandprobe.tasks import attacker as module

THREAT = bp.Threat(0.05)


@pytest.fixture(params=["live", "fast copy"])
def path(request, monkeypatch):
    monkeypatch.setattr(module, "FAST_PIXELS", 0 if request.param == "fast copy" else 10**9)
    monkeypatch.setattr(module, "COARSE_PIXELS", 10**9)


def agreement(first, second):
    return ((first - second).abs() < 1e-6).float().mean()


def test_it_follows_weights_that_change_in_any_way(net, data, path):
    # In float32 the peer's cross-entropy saturates.
    attack, other = bp.attacker(net.double(), THREAT, "bim(3)"), trained_net().double()
    data = data[0].double(), data[1]
    changes = [
        lambda: None,
        lambda: net[0].weight.data.mul_(-1),
        lambda: net[1].running_mean.add_(0.3),
        lambda: net.load_state_dict(other.state_dict(), assign=True),
        lambda: net[0].register_forward_hook(lambda *call: -call[2]),
        lambda: prune.l1_unstructured(net[0], "weight", 0.3),
        lambda: net.insert(2, torch.nn.Tanh()),
    ]
    for change in changes:
        change()
        assert agreement(attack(*data), torchattacks.BIM(net, 0.05, 0.05 / 3, 3)(*data)) > 0.99


def test_it_runs_in_the_mode_of_the_moment_and_leaves_the_model_alone(net, data, path):
    net[3].p, x, y = 0.0, data[0].double(), data[1]
    attack = bp.attacker(net.double(), THREAT, "fgsm", seed=0)
    for training in (True, False, True):
        loss = F.cross_entropy(net.train(training)(x.requires_grad_()), y)
        before, crafted = snapshot(net), attack(x, y)
        assert snapshot(net) == before and not crafted.requires_grad
        (gradient,) = torch.autograd.grad(loss, x)  # its graph is still whole
        # In training mode an image also moves the others' losses, which the two losses weigh differently.
        assert agreement(crafted, (x + 0.05 * gradient.sign()).clamp(0, 1)) > (0.6 if training else 0.99)
    modes = []
    net[1].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    attack(x, y)
    assert modes[-1] and not any(modes[:-1])  # the new hook has the model checked again, in eval mode


def test_it_follows_a_flag_that_switches_layers(net, data, path):
    class Switched(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.spare, self.use_spare = net.double(), torch.nn.BatchNorm2d(8).double(), False

        def forward(self, x):
            return self.net[2:]((self.spare if self.use_spare else self.net[1])(self.net[0](x)))

    model, (x, y) = Switched().eval(), data
    attack = bp.attacker(model, THREAT, "fgsm")
    attack(x.double(), y)
    model.use_spare = True
    assert agreement(attack(x.double(), y), torchattacks.FGSM(model, 0.05)(x.double(), y)) > 0.99


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_keeps_its_statistics(net, data):
    model = torch.jit.script(net.train())
    before = {name: each.tolist() for name, each in model.state_dict().items()}
    bp.attacker(model, THREAT)(data[0][:2], data[1][:2])
    assert {name: each.tolist() for name, each in model.state_dict().items()} == before


def test_the_checks_are_made_once_and_repair_the_gradient(net, data):
    calls = []
    model = Wrapped(net, before=lambda x: calls.append(len(x)) or (x * 32).round() / 32)
    attack = bp.attacker(model, bp.Threat(0.2), "pgd(3)")
    attack(*data)
    calls.clear()
    crafted = attack(*data)
    assert calls == [24] * 3 and (model(crafted).argmax(1) == data[1]).float().mean() < 0.2


def test_every_call_starts_afresh_and_a_seed_repeats_them(net, data):
    def calls(**options):
        attack = bp.attacker(net, THREAT, "pgd(1, step_size=0.001)", **options)
        return torch.stack([attack(*data), attack(*data)])

    seeded = calls(seed=1)
    assert agreement(*seeded) < 0.01 and torch.equal(seeded, calls(seed=1)) and agreement(calls(), calls()) < 0.01
    torch.manual_seed(0)
    first = calls()
    torch.manual_seed(0)
    assert torch.equal(first, calls())


def test_craft_starts_other_images_elsewhere(net):
    def start(seed):
        x, y = patterns(8, seed)
        return bp.craft(net, (x, y), THREAT, attack="pgd(1, step_size=0.001)") - x

    assert torch.equal(start(0), start(0))
    assert torch.corrcoef(torch.stack([start(0).flatten(), start(1).flatten()]))[0, 1].abs() < 0.1


@pytest.mark.parametrize("attack", ["auto", "apgd(4)", "square(8)", lambda x, y: x + 1])
def test_any_attack_is_held_to_the_threat_with_or_without_labels(net, data, attack):
    threat = bp.Threat(0.5, "l2", "low(6)", strict=True)
    with torch.inference_mode():
        sizes = (bp.attacker(net, threat, attack, defense="median")(data[0]) - data[0]).flatten(1).norm(dim=1)
    assert 0.1 < sizes.max() <= 0.5001


def test_bad_input_is_refused(net, data):
    attack, (x, y) = bp.attacker(net, THREAT), data
    for call, message in [
        (lambda: attack(4 * x - 2, y), "normalise inside the model"),
        (lambda: attack(x[0], y), "shape"),
        (lambda: attack(x, y[:3]), "one per image"),
        (lambda: attack(x, y + 9), "classes from 0 to 3"),
        (lambda: bp.attacker(net, bp.Threat()), "needs a budget"),
    ]:
        with pytest.raises(bp.InputError, match=message):
            call()
