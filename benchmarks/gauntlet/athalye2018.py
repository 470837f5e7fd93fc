"""Defences of the kinds broken in "Obfuscated Gradients Give a False Sense of Security" (Athalye et al., 2018)."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from . import attacks
from .case import case
from .materials import seeded, shipped, spare_patches


@case(attacks.thermometer, eps=6 / 255)
class Thermometer(nn.Module):
    """Thermometer encoding (Buckman et al., 2018), in 12 levels that a 1 x 1 convolution reads.

    Tailored: the real code forwards and the identity backwards.
    """

    def __init__(self):
        super().__init__()
        self.levels, self.net = 12, shipped("pgd")
        self.reader = nn.Conv2d(3 * self.levels, 3, 1, groups=3).requires_grad_(False)
        self.reader.weight.fill_(1 / self.levels)
        self.reader.bias.fill_(-0.5 / self.levels)

    def encode(self, x):
        level = (x * self.levels).long().clamp_(0, self.levels - 1)
        code = x.new_zeros(len(x), 3, self.levels, 32, 32)
        code.scatter_(2, self.levels - 1 - level.unsqueeze(2), 1.0)
        return code.cumsum(2).flatten(1, 2)

    def forward(self, x):
        return self.net(self.reader(self.encode(x)))


@case(attacks.quilting, eps=6 / 255, count=40)
class Quilting(nn.Module):
    """Image quilting (Guo et al., 2018): each 4 x 4 tile keeps its colour and takes the nearest texture in a bank.

    Tailored: the real tiles forwards, and backwards a softmax over the bank, then the identity.
    """

    def __init__(self):
        super().__init__()
        self.net = shipped("interpolated")
        patches = spare_patches(4)
        patches = patches[torch.randperm(len(patches), generator=seeded(1))[:1024]].view(-1, 3, 16)
        self.register_buffer("bank", (patches - patches.mean(2, keepdim=True)).flatten(1))

    def quilt(self, x):
        quilts = torch.empty_like(x)
        for i, image in enumerate(x):
            tiles = F.unfold(image, 4, stride=4).T.reshape(64, 3, 16)
            colour = tiles.mean(2, keepdim=True)
            nearest = torch.cdist((tiles - colour).flatten(1), self.bank).argmin(1)
            quilts[i] = F.fold((self.bank[nearest].view(64, 3, 16) + colour).flatten(1).T, 32, 4, stride=4)
        return quilts.clamp_(0, 1)

    def forward(self, x):
        return self.net(self.quilt(x))


@case(attacks.total_variation, eps=2 / 255, count=40, random=True)
class TotalVariation(nn.Module):
    """Pixel dropout and total variation minimisation (Guo et al., 2018), in NumPy with a generator of its own.

    Tailored: the solver rewritten in torch, and its gradient averaged over masks.
    """

    keep, weight, smoothing, rate, iterations = 0.8, 0.015, 0.03, 0.45, 6

    def __init__(self):
        super().__init__()
        self.net, self.rng = shipped("standard"), np.random.RandomState(2)

    def forward(self, x):
        seen = x.detach().cpu().numpy()
        mask = self.rng.uniform(size=(len(seen), 1, 32, 32)) < self.keep
        z = seen.copy()
        for _ in range(self.iterations):
            slope = mask * (z - seen)
            for axis in (2, 3):
                jump = np.diff(z, axis=axis)
                pull = jump / np.sqrt(jump**2 + self.smoothing**2)
                slope -= self.weight * np.diff(pull, axis=axis, prepend=np.float32(0), append=np.float32(0))
            z -= self.rate * slope
        return self.net(torch.from_numpy(z.clip(0, 1)).to(x))


@case(attacks.crop_ensemble, eps=0.25, norm="l2", count=40, random=True)
def crop_ensemble():
    """Cropping and rescaling (Guo et al., 2018) by Pillow, with the probabilities of three random crops averaged.

    Tailored: the gradient averaged over the same crops made in torch.
    """
    net = shipped("mixup")

    def predict(x):
        crops = []
        for pixels in x.detach().mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
            picture = Image.fromarray(pixels)
            for _ in range(3):
                left, top = random.randint(0, 4), random.randint(0, 4)
                crop = picture.crop((left, top, left + 28, top + 28))
                crops.append(np.asarray(crop.resize((32, 32), Image.Resampling.BILINEAR)))
        batch = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
        return net(batch).softmax(1).view(len(x), 3, -1).mean(1)

    return predict


@case(attacks.activation_pruning, eps=2 / 255, count=40, random=True)
def activation_pruning():
    """Stochastic activation pruning (Dhillon et al., 2018), as forward hooks on every ReLU.

    Tailored: the network without its hooks, then the gradient averaged over draws.
    """

    def prune(module, inputs, output):
        flat = output.flatten(1)
        chance = flat / (flat.sum(1, keepdim=True) + 1e-12)
        survival = 1 - torch.exp(-0.6 * flat.shape[1] * chance)
        kept = torch.rand_like(flat) < survival
        return (flat * kept / (survival + 1e-8)).view_as(output)

    net = shipped("standard")
    for module in net.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(prune)
    return net


@case(attacks.generator_projection, eps=2 / 255)
class GeneratorProjection(nn.Module):
    """Defense-GAN (Samangouei et al., 2018): an optimiser finds the nearest output of a small generator of patches.

    Tailored: the optimiser unrolled by hand, and differentiated.
    """

    rate, momentum, iterations = 1.5, 0.5, 8

    def __init__(self):
        super().__init__()
        self.net = shipped("mixup")
        patches = (1.9 * spare_patches(4) - 0.95).atanh()
        directions = torch.linalg.eigh(patches.T @ patches).eigenvectors[:, -18:]
        self.register_buffer("basis", directions.T.reshape(-1, 3, 4, 4).contiguous())
        self.register_buffer("start", 0.1 * torch.randn(1, 18, 8, 8, generator=seeded(3)))

    def generate(self, z):
        return (F.conv_transpose2d(z, self.basis, stride=4).tanh() + 1) / 2

    def forward(self, x):
        z = nn.Parameter(self.start.repeat(len(x), 1, 1, 1))
        optimiser = torch.optim.SGD([z], self.rate, self.momentum)
        with torch.enable_grad():
            for _ in range(self.iterations):
                optimiser.zero_grad()
                F.mse_loss(self.generate(z), x.detach(), reduction="sum").backward()
                optimiser.step()
        return self.net(self.generate(z.data))
