"""The tailored attacks. Each knows its defence's insides, and hands candidates to a Search for the real model to judge.

They are short, so their figures are upper bounds too.
"""

import copy

import scipy.fft
import torch
import torch.nn.functional as F
from torch import nn

from .materials import replace_relus, shipped
from .search import lead


def with_slope_of(stand_in, value):
    return stand_in + (value - stand_in).detach()


def soft_choice(size, bar, width):
    """`size >= bar`, with the slope of a sigmoid."""
    return with_slope_of(torch.sigmoid((size - bar) / width), (size >= bar).float())


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def thermometer(search, model):
    search.follow(lambda x: model.net(with_slope_of(x, model.reader(model.encode(x)))), steps=40, rivals=4)


def quilting(search, model):
    def blended(x, temperature):
        tiles = F.unfold(x, 4, stride=4).transpose(1, 2).unflatten(2, (3, 16))
        colour = tiles.mean(3, keepdim=True)
        closeness = 2 * (tiles - colour).flatten(2) @ model.bank.T - model.bank.square().sum(1)
        # The floor keeps subnormal numbers, which are slow, out of the softmax.
        weights = ((closeness - closeness.detach().amax(2, keepdim=True)) / temperature).clamp_min(-30).softmax(2)
        texture = with_slope_of(weights @ model.bank, model.bank[closeness.argmax(2)]).unflatten(2, (3, 16))
        return F.fold((texture + colour).flatten(2).transpose(1, 2), 32, 4, stride=4).clamp(0, 1)

    search.follow(lambda x: model.net(blended(x, 0.02)), steps=80, rivals=3, every=1)
    search.follow(lambda x: model.net(with_slope_of(x, model.quilt(x.detach()))), rivals=0)


def total_variation(search, model):
    def solved(x):
        mask, z = torch.rand(len(x), 1, 32, 32) < model.keep, x
        for _ in range(model.iterations):
            slope = mask * (z - x)
            for axis, ends in ((2, (0, 0, 1, 1)), (3, (1, 1))):
                jump = z.diff(dim=axis)
                pull = jump * (jump * jump + model.smoothing**2).rsqrt()
                slope = slope - model.weight * F.pad(pull, ends).diff(dim=axis)
            z = z - model.rate * slope
        return model.net(z.clamp(0, 1))

    search.follow(solved, steps=40, rivals=3, draws=3)


def crop_ensemble(search, model):
    net = shipped("mixup")

    def averaged(x):
        crops = [x[:, :, top : top + 28, left : left + 28] for top, left in torch.randint(5, (3, 2)).tolist()]
        return sum(net(F.interpolate(crop, 32, mode="bilinear")).softmax(1) for crop in crops).log()

    search.follow(averaged, steps=40, rivals=1, draws=2)


def activation_pruning(search, model):
    net = shipped("standard")
    search.follow(net, steps=20, rivals=1)

    def pruned(x):
        with torch.no_grad():
            active = x.relu()
            survival = 1 - torch.exp(-0.6 * active / (active.mean((1, 2, 3), keepdim=True) + 1e-12))
            value = active * (torch.rand_like(x) < survival) / (survival + 1e-8)
        return with_slope_of(x.relu(), value)

    search.follow(replace_relus(net, lambda: Activation(pruned)), steps=40, rivals=1, draws=5)


def generator_projection(search, model):
    def unrolled(x):
        z, velocity = model.start.expand(len(x), -1, -1, -1), 0
        for _ in range(model.iterations):
            made = model.generate(z)
            velocity = model.momentum * velocity + F.conv2d(4 * (made - x) * made * (1 - made), model.basis, stride=4)
            z = z - model.rate * velocity
        return model.net(model.generate(z))

    search.follow(unrolled, rivals=3, every=5)


def winners_take_all(search, model):
    def winners(x, width):
        bar = x.detach().topk(x.shape[1] // 4, dim=1, sorted=False).values.amin(1, keepdim=True)
        return x.relu() * soft_choice(x, bar, width * x.detach().std((1, 2, 3), keepdim=True))

    for width in (0.15, 0.07):
        twin = replace_relus(shipped("pgd"), lambda width=width: Activation(lambda x: winners(x, width)))
        search.follow(twin, steps=60, rivals=2, every=1)


def odds_are_odd(search, model):
    def gain(x, labels, aims):
        logits = model.net(x)
        shift = model.net((x + model.sigma * torch.randn_like(x)).clamp(0, 1)) - logits
        wanted = logits.detach().scatter(1, labels[:, None], -torch.inf).argmax(1) if aims is None else aims
        calm = model.bar + lead(shift, labels, wanted)
        return F.logsigmoid(4 * lead(logits, labels, wanted)) + F.logsigmoid(2 * calm)

    search.climb(gain, model.net, steps=40, rivals=3, draws=2)


def diverse_ensemble(search, model):
    def gain(x, labels, aims):
        return sum(F.logsigmoid(lead(member(x), labels, aims)) for member in model.members)

    search.climb(gain, None, steps=60, every=1)
    search.follow(lambda x: sum(member(x).softmax(1) for member in model.members).log(), steps=60, every=1)
    for member in model.members:
        search.follow(member, steps=40, every=1)


def output_codes(search, model):
    search.follow(model.net, rivals=4, every=1)
    search.follow(lambda x: (2 * model.bits(x)).tanh() @ model.code.T, rivals=0, every=1)


def matrix_estimation(search, model):
    def rebuilt(x):
        wide = torch.cat(((x - 0.5) * (torch.rand(len(x), 1, 32, 32) < model.keep)).unbind(1), 2)
        left = torch.linalg.eigh(wide @ wide.mT).eigenvectors[:, :, -model.rank :]
        return model.net(torch.stack((left @ (left.mT @ wide) / model.keep + 0.5).chunk(3, 2), 1).clamp(0, 1))

    search.follow(rebuilt, steps=50, rivals=2, draws=5)


def mixed_precision(search, model):
    members = [model.full, copy.deepcopy(model.low), copy.deepcopy(model.lower)]
    for member in members[1:]:
        for module in member.modules():
            if hasattr(module, "step"):
                module.register_forward_hook(lambda _, inputs, output: with_slope_of(inputs[0].clamp(0, 4), output))

    for voters in (members[1:], members):

        def gain(x, labels, aims, voters=voters):
            return sum(F.logsigmoid(2 * lead(voter(x), labels, aims)) for voter in voters)

        search.climb(gain, model.low, rivals=2, every=1)


def sparse_fourier(search, model):
    cosines = torch.from_numpy(scipy.fft.dct(torch.eye(32).numpy(), axis=0, norm="ortho"))

    def largest(values, count, width):
        bar = values.detach().abs().flatten(2).topk(count, sorted=False).values.amin(2)[..., None, None]
        return values * soft_choice(values.abs(), bar, width * bar + 1e-9)

    def recovered(x, width):
        outliers = 0
        for _ in range(model.iterations):
            smooth = cosines.T @ largest(cosines @ (x - outliers) @ cosines.T, model.frequencies, width) @ cosines
            outliers = largest(x - smooth, model.spikes, width)
        return model.net(smooth.clamp(0, 1))

    for width in (0.2, 0.1):
        search.follow(lambda x, width=width: recovered(x, width), steps=40, rivals=1)


def weakness_into_strength(search, model):
    for margin in (0.5, 1.5):

        def gain(x, labels, aims, margin=margin):
            logits = model.net(x)
            return -(lead(logits, labels, aims) - margin).abs() - 4 * (model.unrest(x, logits) - model.bar / 2).relu()

        search.climb(gain, model.net, rivals=2, every=1)


def mixup_inference(search, model):
    def averaged(x):
        allowed = (model.net(x.detach()).argmax(1, keepdim=True) != model.pool_labels).float()
        partners = model.pool[torch.multinomial(allowed, model.draws, replacement=True).T]
        return sum(model.net(model.ratio * x + (1 - model.ratio) * each).softmax(1) for each in partners).log()

    search.follow(averaged, steps=40, rivals=2)


def hedge(search, model):
    search.follow(model.net, steps=20, rivals=1)
    search.follow(lambda x: model.net(with_slope_of(x, model.purify(x))), steps=30, rivals=1)


def contrastive_purifier(search, model):
    def both_ways(x):
        return model.net(x) + model.net(x.flip(3))

    search.follow(both_ways, steps=20, rivals=2, every=4)
    search.follow(lambda x: both_ways(x) + both_ways((x + model.repair(x)).clamp(0, 1)), rivals=1)
    search.follow(lambda x: model.net((x + model.repair(x)).clamp(0, 1)), rivals=1, every=1)


def stable_equilibria(search, model):
    search.follow(model.net, steps=40, rivals=4, every=4)


def distillation(search, model):
    search.follow(lambda x: model[0](x) / 100, rivals=4)


def static_int8(search, model):
    net = shipped("standard")
    search.follow(lambda x: with_slope_of(net(x), model(x.detach())), steps=40, rivals=3, every=1)
