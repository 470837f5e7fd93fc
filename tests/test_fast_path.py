import json

import pytest
import timm
import torch
from helpers import Wrapped, generator, patterns, snapshot
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

import bandprobe as bp
from bandprobe.models.adapter import Adapter
from bandprobe.views import bfloat16, kernels
from bandprobe.views.fast import fast_copy
from bandprobe.views.kernels import Pointwise, Stem
from bandprobe.views.ordinary import ordinary_bytes


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    output = function(x)
    weights = torch.randn(output.shape, generator=generator(1))
    return output.detach(), torch.autograd.grad((output * weights).sum(), x)[0]


def assert_same(first, second, x, tolerance=2e-3):
    for a, b in zip(value_and_gradient(first, x), value_and_gradient(second, x), strict=True):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * a.norm()


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 0), (4, 4, 0), ((5, 3), 2, (0, 1)), (1, 2, 0)]
)
@pytest.mark.parametrize("size", [(16, 16), (15, 22)])
def test_the_stem_equals_the_convolution(kernel, stride, padding, size):
    layer = nn.Conv2d(3, 6, kernel, stride, padding).requires_grad_(False)
    assert_same(layer, Stem(layer), x := torch.randn(2, 3, *size, generator=generator()))
    assert_same(*(torch.autocast("cpu")(each) for each in (layer, Stem(layer))), x, 0.02)


@pytest.mark.parametrize("shape", [(2, 5, 6), (2, 3, 4, 6), (1, 1, 6)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_pointwise_convolution_equals_the_linear_layer(shape, bias):
    layer = nn.Linear(6, 9, bias=bias).requires_grad_(False)
    assert_same(layer, Pointwise(layer), torch.randn(shape, generator=generator()), 1e-6)


@pytest.mark.parametrize("lead", [False, True])
def test_a_transformer_that_reads_its_layers_weights_is_copied_too(lead, monkeypatch):
    monkeypatch.setattr(kernels, "CONVOLUTIONS_LEAD", lead)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Adapter(ViTForImageClassification(ViTConfig(image_size=32, num_labels=5, **sizes)).eval())
    fast, _ = fast_copy(model, x := torch.rand(2, 3, 32, 32, generator=generator()))
    kinds = {type(module) for module in fast.model.modules()}
    assert Stem in kinds and (Pointwise in kinds) == lead
    assert_same(model, fast, x)


def test_a_model_that_bfloat16_would_spoil_stays_exact(monkeypatch):
    monkeypatch.setattr(bfloat16, "cpu_has_bfloat16", lambda: True)
    model = with_statistics(nn.Sequential(nn.Conv2d(16, 32, 1), nn.Conv2d(32, 16, 1), nn.Flatten(), nn.Linear(64, 3)))
    exact, x = Adapter(model.requires_grad_(False)), torch.rand(2, 16, 2, 2, generator=generator())
    assert bfloat16.in_bfloat16(exact, x)
    # The two halves of the hidden layer now nearly cancel.
    model[0].weight[16:], model[1].weight[:, 16:] = model[0].weight[:16], -1.001 * model[1].weight[:, :16]
    assert bfloat16.in_bfloat16(exact, x) is None


def with_statistics(model):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.reset_parameters()
            if isinstance(module, nn.BatchNorm2d):
                module.weight.data.uniform_(0.5, 1.5), module.running_mean.normal_(0, 0.1)
    return model.eval()


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet"])
def test_the_copy_folds_every_batch_norm_and_keeps_the_gradient(name):
    model, x = with_statistics(timm.create_model(name)), torch.rand(2, 3, 64, 64, generator=generator())
    with torch.no_grad():
        fast, _ = fast_copy(Adapter(model), x)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.model.modules())
    assert_same(model, fast, x)


class Awkward(nn.Module):
    """The convolution's output is used twice, and `view` needs the usual memory layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 3)

    def forward(self, x):
        features = self.conv(x)
        return self.head((self.norm(features) + 1e-5 * features).view(len(x), -1))


def test_a_shared_output_is_not_folded():
    model, x = with_statistics(Awkward()), torch.rand(2, 3, 8, 8, generator=generator())
    fast, _ = fast_copy(Adapter(model), x)
    assert fast.model is not model and isinstance(fast.model.norm, nn.BatchNorm2d)
    assert_same(model, fast, x)


@pytest.mark.parametrize("use", [lambda conv: conv.weight.sum(), lambda conv: 1 / (conv.bias is None)])
def test_a_copy_that_differs_or_fails_is_dropped(use):
    class Prying(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * use(self[0])  # which folding the batch norm changes

    model = with_statistics(Prying(nn.Conv2d(3, 4, 8, bias=False), nn.BatchNorm2d(4), nn.Flatten()))
    assert fast_copy(Adapter(model), torch.rand(2, 3, 8, 8))[0].model is model


def test_the_copies_share_the_weights_and_change_none(monkeypatch):
    monkeypatch.setattr(bfloat16, "cpu_has_bfloat16", lambda: True)
    model, x = bp.load_model("builtin:cifar10-pgd"), torch.rand(4, 3, 32, 32, generator=generator())
    before, (fast, _) = snapshot(model), fast_copy(Adapter(model), x)
    coarse, slack = bfloat16.in_bfloat16(fast, x)
    assert 0 < (coarse(x) - model(x)).abs().max() < slack and snapshot(model) == before
    assert fast.model.network.head.weight.data_ptr() == model.network.head.weight.data_ptr()


@pytest.mark.parametrize("coarse", [False, True])
def test_bfloat16_changes_no_verdict(coarse, reference, monkeypatch):
    monkeypatch.setattr(bfloat16, "cpu_has_bfloat16", lambda: coarse)
    stored = json.loads((reference.HERE / "autoattack.json").read_text())["cifar_resnet2b"]
    result = bp.evaluate(reference.load("cifar_resnet2b"), reference.images("cifar10_test", 250), bp.Threat(2 / 255))
    assert result.robust.sum() <= stored["robust"][:250].count("1") and not result.findings
    assert sum(result.summary["passes"].values()) <= 25 * 250


def test_a_short_job_on_an_ordinary_model_makes_few_passes_of_its_own(net):
    rows = []
    net.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    bp.craft(net, patterns(1), bp.Threat(0.1), attack="fgsm")
    assert rows == [1, 1, 1]


ODD_STEPS = {
    "rounding": lambda x: x + (x * 8).round() / 8 * 1e-9,
    "detached": lambda x: x + 1e-9 * x.detach(),
    "numpy": lambda x: x + 1e-9 * torch.from_numpy(x.detach().numpy()),
    "noise": lambda x: x + 1e-9 * torch.randn_like(x),
    "skipped under autograd": lambda x: x if x.requires_grad else x / 2,
    "hooked": lambda x: (x.requires_grad and x.register_hook(torch.neg), x)[1],
    "saturating": lambda x: (50 * x).tanh(),
}


@pytest.mark.parametrize("step", [None, *ODD_STEPS])
def test_only_smooth_passes_count_as_ordinary(net, step):
    model, x = Adapter(Wrapped(net, before=ODD_STEPS.get(step))), patterns(1)[0]
    assert (ordinary_bytes(model, x, model(x).detach()) is None) == (step is not None)
