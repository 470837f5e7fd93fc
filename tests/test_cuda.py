"""The GPU path. What does not need a GPU is also run on the CPU, by telling the code that the CPU is one."""

import functools
import warnings

import pytest
import torch
from helpers import Wrapped, patterns, trained_net
from torch.utils._python_dispatch import TorchDispatchMode

import bandprobe as bp
from bandprobe.core.registry import components
from bandprobe.models.adapter import Adapter
from bandprobe.views import accelerated

THREAT = bp.Threat(12 / 255)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(accelerated, "DEVICES", (request.param,))
    if request.param == "cpu":
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    return request.param


def test_only_the_search_runs_in_half_precision(device, monkeypatch):
    seen, net = set(), trained_net()
    watched = Wrapped(net, after=lambda z: seen.add((z.dtype, z.requires_grad)) or z).eval()
    halved = bp.evaluate(watched, patterns(48), THREAT, device=device)
    assert (torch.float16, True) in seen and (torch.float16, False) not in seen
    monkeypatch.setattr(accelerated, "DEVICES", ())
    assert torch.equal(halved.robust, bp.evaluate(net, patterns(48), THREAT, device="cpu").robust)


def test_a_defence_that_takes_gradients_gets_them_in_full_precision(device):
    seen = set()
    watched = Wrapped(trained_net(), after=lambda z: seen.add(z.dtype) or z).eval()
    bp.craft(watched, patterns(8), THREAT, attack="pgd(2)", defense="post_average(approx, 2)", device=device)
    assert seen == {torch.float32}


@pytest.mark.parametrize("scale", [1e-9, 1e6], ids=["underflow", "overflow"])
def test_a_model_that_half_precision_breaks_keeps_full_precision(device, scale):
    net = trained_net()
    net[-1].weight.data *= scale
    net[-1].bias.data *= scale
    exact = Adapter(net.to(device))
    assert accelerated.accelerated(exact, patterns(2)[0].to(device), 1000) == (exact, 0)


def test_only_a_large_job_is_compiled(device):
    exact, probe = Adapter(trained_net().to(device).requires_grad_(False)), patterns(2)[0].to(device)
    small, large = (accelerated.accelerated(exact, probe, size)[0].model for size in (1000, accelerated.COMPILE_PIXELS))
    assert small.quick is exact.model and large.quick is not exact.model


class Waits(TorchDispatchMode):
    """Counts the operations that make the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += any(name in str(operation) for name in ("_local_scalar_dense", "nonzero", "equal", "unique"))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("attack", ["mim", "pgd(5)", "apgd(5)", "square(5)", "di(3)", "cw(3, 2)"])
def test_waits_do_not_grow_with_the_number_of_images(attack):
    def waits(count):
        with Waits() as counted:
            bp.craft(net, patterns(count), THREAT, attack=attack, defense="resize_pad", device="cpu", batch_size=64)
        return counted.count

    net = trained_net()
    waits(32)
    assert 0 < waits(64) == waits(32)


@pytest.mark.cuda
def test_cuda_synchronises_no_more_for_more_images():
    def synchronisations(count):
        with warnings.catch_warnings(record=True, action="always") as caught:
            bp.craft(net, patterns(count), THREAT, attack="mim", device="cuda")
        return len(caught)

    net = trained_net().cuda()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        synchronisations(128)
        assert synchronisations(512) <= synchronisations(128)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("attack", sorted(components("attack").keys() - {"combine", "images", "fab"}))
def test_every_attack_runs_on_cuda(attack):
    spec = f"{attack}(50)" if attack in ("square", "simba", "boundary") else attack
    threat = bp.Threat(THREAT.eps, band="low(8)")
    found = [bp.evaluate(trained_net(), patterns(48), threat, attack=spec, device=each) for each in ("cuda", "cpu")]
    assert found[0].robust_accuracy == pytest.approx(found[1].robust_accuracy, abs=0.1)


@pytest.mark.cuda
def test_a_study_and_a_profile_run_on_cuda(tmp_path):
    study = {"data": patterns(24), "eps": THREAT.eps, "names": {"net": trained_net()}, "models": "net"}
    study |= {"defenses": ["none", "jpeg", "resize_pad"], "sources": ["white-box", "grey-box"]}
    on_gpu, on_cpu = (bp.run(study, tmp_path / each, device=each, workers=2).cells() for each in ("cuda", "cpu"))
    assert on_gpu["robust_accuracy"].tolist() == pytest.approx(on_cpu["robust_accuracy"].tolist(), abs=0.1)
    assert bp.profile(trained_net(), patterns(24), steps=2, device="cuda").summary["images"] == 24
