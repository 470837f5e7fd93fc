"""Small models and data whose right answers are known."""

import contextlib
import copy
import functools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

NET = "helpers:trained_net"


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def patterns(count, seed=0, classes=4, shape=(3, 12, 12)):
    """Noisy copies of one smooth pattern per class, on the 8-bit grid."""
    bases = F.interpolate(torch.randn(classes, shape[0], 3, 3, generator=generator(99)), shape[1:], mode="bilinear")
    y = torch.arange(count) % classes
    strength = 0.04 + 0.12 * torch.rand(count, 1, 1, 1, generator=generator(seed + 1000))
    x = 0.5 + strength * bases[y] + 0.03 * torch.randn(count, *shape, generator=generator(seed))
    return (x.clamp(0, 1) * 255).round() / 255, y


def untrained_net(classes=4, channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2),
        nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, classes),
    )  # fmt: skip


@contextlib.contextmanager
def _one_thread():
    """Rounding depends on the thread count, and a study's workers must train the very weights that its planner did."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _trained(classes, shape):
    with _one_thread(), torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(0)
        net, (x, y) = untrained_net(classes, shape[0]), patterns(32 * classes, 7, classes, shape)
        optimizer = torch.optim.Adam(net.parameters(), 0.02)
        for _ in range(60):
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
        optimizer.zero_grad()
    return net.eval()


def trained_net(classes=4, shape=(3, 12, 12)):
    return copy.deepcopy(_trained(classes, shape))


def linear_problem(count=12, classes=2, shape=(1, 6, 6), seed=0):
    """A linear model in float64, and images far enough from 0 and 1 that the box never binds."""
    layer = nn.Linear(int(np.prod(shape)), classes, bias=False).double()
    weight = torch.randn(layer.weight.shape, generator=generator(seed), dtype=torch.float64)
    layer.weight.data = weight - weight.mean(1, keepdim=True)
    x = 0.3 + 0.4 * torch.rand(count, *shape, generator=generator(seed + 1), dtype=torch.float64)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, x, model(x).argmax(1)


def linear_distances(model, x, y, norm):
    """The closed form: how far each image is from the nearest boundary."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    gaps = logits.gather(1, y[:, None]) - logits
    reach = (weight[None] - weight[y][:, None]).norm(1 if norm == "linf" else 2, dim=2)
    return (gaps / reach).nan_to_num(torch.inf).amin(1)


def size_of(change, norm):
    values = (change.abs().amax(1) if norm == "l0" else change).flatten(1)
    return values.norm(p={"linf": torch.inf, "l2": 2, "l1": 1, "l0": 0}[norm], dim=1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Wrapped(nn.Module):
    """A network with bare code, and no submodule, before and after it."""

    def __init__(self, net, before=None, after=None):
        super().__init__()
        self.net, self.before, self.after = net, before or (lambda x: x), after or (lambda z: z)

    def forward(self, x):
        return self.after(self.net(self.before(x)))


def picture(image):
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())


def save_folder(root, x, y, names):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        picture(image).save(root / names[label] / f"{number:03d}.png")
    return root


def snapshot(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [(module.training, len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        [(p.requires_grad, p.grad is None or p.grad.tolist(), p.stride(), p.device) for p in model.parameters()],
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


def tiny_diffusion(prediction="epsilon", **schedule):
    """An untrained pipeline for the images of `patterns`."""
    import diffusers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(
            12, block_out_channels=(4,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
            layers_per_block=1, norm_num_groups=2, mid_block_type=None, dropout=0.1,
        )  # fmt: skip
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(prediction_type=prediction, **schedule))
