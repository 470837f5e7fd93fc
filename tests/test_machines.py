"""Other devices, other systems, and very large images."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import Wrapped, generator, patterns, snapshot, trained_net
from simulated_device import DEVICE, SimulatedDevice, is_there
from torch import nn

import bandprobe as bp
from bandprobe.core import devices
from bandprobe.core.batching import BatchLimit
from bandprobe.core.thumbnails import energy, shrunk
from bandprobe.data.sources import ArrayData
from bandprobe.engine import local, sample, session
from bandprobe.report.pictures import panels
from bandprobe.threat.dct import dct

THREAT = bp.Threat(12 / 255)


@pytest.fixture
def second(monkeypatch):
    """A machine whose default is the simulated device."""
    trained_net()
    monkeypatch.setattr(devices, "default_device", lambda: DEVICE)
    monkeypatch.setattr(devices, "accelerators", lambda: [DEVICE])
    with SimulatedDevice(limited=False) as simulation:
        yield simulation


def outcome(model, attack="pgd(3)", data=None, **options):
    result = bp.evaluate(model, data or patterns(16), THREAT, attack=attack, **options)
    return result.summary["settings"]["device"], result.robust.tolist()


class Plain(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.shift, self.scales = net, torch.zeros(3, 1, 1), {"all": [torch.ones(3, 1, 1)]}

    def forward(self, x):
        return self.net((x - self.shift) * self.scales["all"][0])


def weight_normed(net):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(net[0])
    return net


def closing_over(net):
    net.to(DEVICE)
    return lambda x: net(x)


def tied_to_the_cpu(net):
    one = torch.ones(3, 1, 1)
    return Wrapped(net, lambda x: x * one)


@pytest.mark.parametrize(
    ("build", "place"),
    [(Plain, "mps:0"), (weight_normed, "mps:0"), (closing_over, "mps:0"), (tied_to_the_cpu, "cpu")],
)
def test_a_model_runs_where_it_can_and_gives_the_same_rows(build, place, second):
    wanted = outcome(trained_net(), device="cpu")[1]
    assert 0 < sum(wanted) < 16
    model = build(trained_net())
    assert outcome(model) == (place, wanted)
    assert outcome(model, device="cpu") == ("cpu", wanted)
    assert outcome(model, device="mps") == ("mps:0", wanted)
    assert not isinstance(model, nn.Module) or not any(map(is_there, model.parameters()))


@pytest.mark.parametrize("wrap", [lambda function: function, bp.load_model])
def test_a_numpy_function_gets_its_images_on_the_cpu(wrap, second):
    net, options = trained_net(), {"attack": "square(20)"}
    model = wrap(lambda x: net(torch.from_numpy(x.detach().numpy())).detach().numpy())
    wanted = outcome(net, device="cpu", **options)[1]
    assert outcome(model, **options) == ("cpu", wanted)
    assert outcome(model, device="mps", **options) == ("mps:0", wanted)


def test_a_source_may_run_on_another_device_than_the_target(second):
    wanted = outcome(trained_net(), source=trained_net(), device="cpu")[1]
    assert outcome(trained_net(), source=tied_to_the_cpu(trained_net())) == ("mps:0", wanted)


def test_a_failure_is_not_blamed_on_the_device(second):
    model = closing_over(nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(32 * 32, 4)))
    with pytest.raises(bp.InputError, match=r"shapes cannot be multiplied.*--size 32"):
        outcome(model)


@pytest.mark.parametrize("build", [Plain, weight_normed, tied_to_the_cpu])
def test_training_finds_a_device_too(build, second, tmp_path):
    bp.train("standard", patterns(16), tmp_path, model=build(trained_net()), epochs=1)
    assert (tmp_path / "model.safetensors").exists()


def test_float64_stays_off_a_device_that_lacks_it(second):
    (x, y), second.limited = patterns(16), True
    wanted = outcome(trained_net(), device="cpu")[1]
    assert outcome(trained_net(), data=(x.double(), y)) == ("cpu", wanted)
    assert outcome(trained_net().double()) == ("cpu", wanted)
    answers = torch.tensor([[1, 2], [1, 3], [0, 3]], device=DEVICE)
    assert devices.commonest(answers).tolist() == [1, 3] and devices.as_float64(answers).dtype == torch.float64


@pytest.mark.parametrize("options", [{"attack": "auto"}, {"defense": "resize_pad"}, {"defense": "jpeg"}], ids=str)
def test_a_run_needs_neither_float64_nor_mode(options, second, tmp_path):
    second.limited = True
    wanted = outcome(trained_net(), device="cpu", **options)[1]
    assert outcome(trained_net(), out=tmp_path, **options) == ("mps:0", wanted)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [Wrapped, lambda frozen: lambda x: frozen(x)])
def test_a_frozen_module_may_lie_inside_the_model(wrap, net):
    frozen = torch.jit.freeze(torch.jit.script(net))
    before = snapshot(net)
    assert outcome(wrap(frozen)) == outcome(net)
    assert not hasattr(frozen, "training") and snapshot(net) == before


@pytest.mark.parametrize(
    "text",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_every_systems_memory_error_halves_the_batch(text):
    def work(rows):
        if rows.stop - rows.start > 2:
            raise RuntimeError(text)
        return rows.start

    assert BatchLimit(8).map(work, 8) == [0, 2, 4, 6]


def test_a_worker_notices_its_parents_end_where_the_parents_id_stays(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        monkeypatch.setattr(local, "WINDOWS", True)
        monkeypatch.setattr(local.os, "getppid", lambda: parent.pid)
        (watcher := threading.Thread(target=local._wait_for, args=(parent.pid,), daemon=True)).start()
        watcher.join(0.1)
        assert watcher.is_alive()
        parent.communicate(b"\n")
    watcher.join(10)
    assert not watcher.is_alive()


def test_the_checks_hold_few_large_images_and_still_decide(net, monkeypatch):
    sizes, read = [], ArrayData._read
    monkeypatch.setattr(ArrayData, "_read", lambda self, rows: sizes.append(len(rows)) or read(self, rows))
    monkeypatch.setattr(sample, "VALUES", 1000)
    monkeypatch.setattr(session, "PROBE_VALUES", 1000)
    with pytest.raises(bp.InputError, match=r"on 24 images.*--bgr gives 100%"):
        outcome(Wrapped(net, lambda x: x.flip(1)), data=patterns(48))
    assert max(sizes) == 2


def test_a_shrunk_gallery_keeps_the_spectrum_of_the_full_size():
    original = np.full((1, 3, 896, 672), 0.5, np.float32)
    stripes = 0.03 * np.cos(np.pi * (2 * np.arange(672) + 1) * 601 / (2 * 672), dtype=np.float32)
    small = shrunk({"original": original, "adversarial": original + stripes})
    assert small["original"].shape == (1, 3, 224, 168)
    assert np.unravel_index(small["energy"].argmax(), (224, 168)) == (0, 601 // 4)
    pair = small["original"][0], small["adversarial"][0]
    assert panels(*pair, small["energy"][0])["spectrum"] != panels(*pair)["spectrum"]
    change = torch.randn(3, 8, 6, generator=generator())
    assert energy(change.numpy()) == pytest.approx(dct(change).square().mean(0).numpy(), abs=1e-5)


def test_large_images_leave_a_small_folder(tmp_path):
    x = torch.rand(4, 3, 640, 640, generator=generator())
    bp.evaluate(lambda images: images.mean((2, 3)), x, THREAT, attack="noise", out=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 20e6
