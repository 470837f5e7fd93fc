import pytest
import timm
import torch
from helpers import generator
from torch import nn

from bandprobe.models.adapter import Adapter
from bandprobe.models.fast import fast_copy
from bandprobe.models.kernels import Stem, Winograd


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    output = function(x)
    weights = torch.randn(output.shape, generator=generator(1))
    return output.detach(), torch.autograd.grad((output * weights).sum(), x)[0]


def assert_same(first, second, x):
    for a, b in zip(value_and_gradient(first, x), value_and_gradient(second, x), strict=True):
        assert a.shape == b.shape and (a - b).norm() <= 2e-3 * a.norm()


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
