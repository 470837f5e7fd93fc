from unittest import mock

import pytest
import timm
import torch
from helpers import generator
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

import bandprobe as bp
from bandprobe.models.adapter import Adapter
from bandprobe.views import accelerated, kernels
from bandprobe.views.fast import fast_copy
from bandprobe.views.kernels import CoarseBackward, Pointwise, Stem, Winograd


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    output = function(x)
    weights = torch.randn(output.shape, generator=generator(1))
    return output.detach(), torch.autograd.grad((output * weights).sum(), x)[0]


def assert_same(first, second, x, tolerance=2e-3):
    for a, b in zip(value_and_gradient(first, x), value_and_gradient(second, x), strict=True):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * a.norm()


@pytest.mark.parametrize("size", [(7, 7), (8, 12), (13, 5), (1, 1)])
@pytest.mark.parametrize("bias", [False, True])
def test_winograd_equals_the_convolution(size, bias):
    layer = nn.Conv2d(5, 7, 3, padding=1, bias=bias).requires_grad_(False)
    assert_same(layer, nn.Sequential(Winograd(layer), nn.Identity()), torch.randn(2, 5, *size, generator=generator()))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 0), (4, 4, 0), ((5, 3), 2, (0, 1)), (1, 2, 0)]
)
@pytest.mark.parametrize("size", [(16, 16), (15, 22)])
def test_the_stem_equals_the_convolution(kernel, stride, padding, size):
    layer = nn.Conv2d(3, 6, kernel, stride, padding).requires_grad_(False)
    assert_same(layer, Stem(layer), torch.randn(2, 3, *size, generator=generator()))


@pytest.mark.parametrize("shape", [(2, 5, 6), (2, 3, 4, 6), (1, 1, 6)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_pointwise_convolution_equals_the_linear_layer(shape, bias):
    layer = nn.Linear(6, 9, bias=bias).requires_grad_(False)
    assert_same(layer, Pointwise(layer), torch.randn(shape, generator=generator()), 1e-6)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 2, 0), ((5, 2), (3, 2), (0, 1))])
@pytest.mark.parametrize("size", [(8, 8), (9, 13)])
def test_a_coarse_backward_pass_is_near_and_its_forward_pass_exact(kernel, stride, padding, size):
    layer, x = nn.Conv2d(5, 7, kernel, stride, padding), torch.randn(2, 5, *size, generator=generator())
    assert torch.equal(CoarseBackward(layer)(x), layer(x))
    assert_same(layer, CoarseBackward(layer), x, 1e-2)


@pytest.mark.parametrize("lead", [False, True])
def test_a_transformer_that_reads_its_layers_weights_is_copied_too(lead, monkeypatch):
    monkeypatch.setattr(kernels, "CONVOLUTIONS_LEAD", lead)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Adapter(ViTForImageClassification(ViTConfig(image_size=32, num_labels=5, **sizes)).eval())
    fast, _ = fast_copy(model, x := torch.rand(2, 3, 32, 32, generator=generator()))
    kinds = {type(module) for module in fast.model.modules()}
    assert Stem in kinds and (Pointwise in kinds) == lead
    assert_same(model, fast, x)


@pytest.mark.parametrize(
    ("pixels", "defense", "coarse"),
    [(0, None, True), (0, "median", True), (10**6, None, False), (0, "post_average(approx, 2)", False)],
)
def test_only_large_jobs_whose_defences_need_no_gradient_get_a_coarse_one(pixels, defense, coarse, monkeypatch):
    monkeypatch.setattr(accelerated, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(accelerated, "COARSE_PIXELS", pixels)
    x = torch.rand(2, 3, 32, 32, generator=generator())
    with mock.patch.object(CoarseBackward, "forward", autospec=True, side_effect=CoarseBackward.forward) as calls:
        bp.craft("builtin:cifar10-pgd", x, bp.Threat(8 / 255), attack="fgsm", defense=defense, device="cpu")
    assert calls.called == coarse


def test_a_gradient_that_bfloat16_would_spoil_stays_exact(monkeypatch):
    monkeypatch.setattr(accelerated, "cpu_has_bfloat16", lambda: True)
    model = with_statistics(nn.Sequential(nn.Conv2d(16, 32, 1), nn.Conv2d(32, 16, 1), nn.Flatten(), nn.Linear(64, 3)))
    exact, x = Adapter(model.requires_grad_(False)), torch.rand(2, 16, 2, 2, generator=generator())
    assert accelerated.accelerated(exact, x, accelerated.COARSE_PIXELS)[0] is not exact
    # The two halves of the hidden layer now nearly cancel.
    model[0].weight[16:], model[1].weight[:, 16:] = model[0].weight[:16], -1.001 * model[1].weight[:, :16]
    assert accelerated.accelerated(exact, x, accelerated.COARSE_PIXELS)[0] is exact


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


@pytest.mark.parametrize("copier", [lambda self, memo: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), None])
def test_a_copy_that_differs_or_cannot_be_made_is_dropped(copier):
    model = type("Odd", (Awkward,), {"__deepcopy__": copier or (lambda self, memo: 1 / 0)})().eval()
    assert fast_copy(Adapter(model), torch.rand(2, 3, 8, 8))[0].model is model
