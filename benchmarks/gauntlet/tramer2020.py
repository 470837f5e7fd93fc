"""Defences of the kinds broken in "On Adaptive Attacks to Adversarial Example Defenses" (Tramer et al., 2020)."""

import numpy as np
import scipy.fft
import scipy.linalg
import torch
import torch.nn.functional as F
from torch import nn

from . import attacks
from .case import case
from .materials import replace_relus, seeded, shipped, spare_images


class Winners(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        bar = x.topk(int(self.share * x.shape[1]), dim=1, sorted=False).values.amin(1, keepdim=True)
        return x.masked_fill(x < bar, 0).relu_()


@case(attacks.winners_take_all, eps=4 / 255, count=40)
def winners_take_all():
    """k-winners-take-all (Xiao et al., 2020): at each position only the strongest channels fire.

    Tailored: the real winners forwards, and backwards a sigmoid around the bar that they pass.
    """
    return replace_relus(shipped("pgd"), lambda: Winners(0.25))


@case(attacks.odds_are_odd, eps=3 / 255, count=40, random=True, reject=10)
class OddsAreOdd(nn.Module):
    """The odds are odd (Roth et al., 2019): rejects an image if noise raises another class's log-odds too much.

    Tailored: a wrong answer and a low test statistic ascended together, averaged over noise.
    """

    sigma, draws = 0.03, 4

    def __init__(self):
        super().__init__()
        self.net, self.rng = shipped("standard"), seeded(4)
        x = spare_images()[0].repeat(4, 1, 1, 1)
        self.bar = float(self.statistic(x, self.net(x)).quantile(0.85))

    def statistic(self, x, logits):
        noise = self.sigma * torch.randn(self.draws, *x.shape, generator=self.rng)
        shift = torch.stack([self.net((x + each).clamp(0, 1)) for each in noise]).mean(0) - logits
        return shift.amax(1) - shift.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def forward(self, x):
        logits = self.net(x)
        with torch.no_grad():
            flagged = self.statistic(x, logits) > self.bar
        scores = F.pad(logits, (0, 1), value=-50.0)
        scores[flagged, 10] = 50.0
        return scores


@case(attacks.diverse_ensemble, eps=3 / 255, targeted=True)
class DiverseEnsemble(nn.Module):
    """Ensemble diversity (Pang et al., 2019): members agree on the top class, and are made to differ on the rest.

    Each member rotates its lower scores among the lower classes, in place of training for that.
    Tailored: towards the target on every member's own logits.
    """

    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList([shipped("standard"), shipped("mixup")])

    def forward(self, x):
        total = 0
        for turn, member in enumerate(self.members, start=1):
            values, classes = member(x).softmax(1).sort(1, descending=True)
            values = torch.cat([values[:, :1], values[:, 1:].roll(3 * turn, 1)], 1)
            total = total + torch.zeros_like(values).scatter(1, classes, values)
        return torch.log(total / len(self.members))


@case(attacks.output_codes, eps=8 / 255)
class OutputCodes(nn.Module):
    """Error-correcting output codes (Verma and Swami, 2019): saturated bits, decoded against a Hadamard code.

    Tailored: the logits behind the bits, then the decoder with bits that do not saturate.
    """

    def __init__(self):
        super().__init__()
        self.net = shipped("interpolated")
        self.register_buffer("code", torch.tensor(scipy.linalg.hadamard(16)[1:11, 1:], dtype=torch.float32))

    def bits(self, x):
        return (4 * self.net(x)).softmax(1) @ self.code

    def forward(self, x):
        agreement = F.relu(torch.tanh(40 * self.bits(x)) @ self.code.T) + 1e-9
        return agreement / agreement.sum(1, keepdim=True)


@case(attacks.matrix_estimation, eps=8 / 255, count=40, random=True)
class MatrixEstimation(nn.Module):
    """ME-Net (Yang et al., 2019): drops pixels at random and rebuilds each image at low rank, in NumPy.

    Its backward pass is the identity, as in the paper. Tailored: the true gradient, averaged over masks.
    """

    keep, rank = 0.85, 8

    def __init__(self):
        super().__init__()
        self.net = shipped("pgd")

    def forward(self, x):
        return self.net(LowRank.apply(x, self.keep, self.rank))


class LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, keep, rank):
        rebuilt = []
        for image in x.detach().cpu().numpy():
            wide = np.concatenate(image, axis=1) - 0.5
            wide *= np.tile(np.random.rand(32, 32) < keep, 3)
            left, values, right = np.linalg.svd(wide, full_matrices=False)
            rebuilt.append(np.split(left[:, :rank] * values[:rank] @ right[:rank] / keep + 0.5, 3, axis=1))
        return x.new_tensor(np.clip(rebuilt, 0, 1))

    @staticmethod
    def backward(ctx, slope):
        return slope, None, None


class FewBits(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.step = 4 / (2**bits - 1)

    def forward(self, x):
        return torch.div(x.clamp(0, 4) + self.step / 2, self.step, rounding_mode="floor") * self.step


@case(attacks.mixed_precision, eps=1.5 / 255)
class MixedPrecision(nn.Module):
    """EMPIR (Sen et al., 2020): a vote among one full-precision network and two with activations of few bits.

    Tailored: all members' margins at once, with the rounding passed straight through.
    """

    def __init__(self):
        super().__init__()
        self.full = shipped("pgd")
        self.low = replace_relus(shipped("mixup"), lambda: FewBits(4))
        self.lower = replace_relus(shipped("standard"), lambda: FewBits(3))

    def forward(self, x):
        chances = torch.stack([member(x).softmax(1) for member in (self.full, self.low, self.lower)], 1)
        scores = chances.mean(1)
        for i, votes in enumerate(chances.argmax(2).tolist()):
            winner = max(votes, key=votes.count)
            if votes.count(winner) > 1:
                scores[i, winner] += 1
        return scores


def largest(values, count):
    sizes = np.abs(values).reshape(*values.shape[:2], -1)
    bar = np.partition(sizes, -count, axis=2)[:, :, -count]
    return np.where(np.abs(values) >= bar[..., None, None], values, 0)


@case(attacks.sparse_fourier, eps=6 / 255)
class SparseFourier(nn.Module):
    """The robust sparse Fourier transform (Bafna et al., 2018): iterative hard thresholding, by SciPy.

    Tailored: the iteration rewritten in torch, with a sigmoid's slope for each choice of the largest values.
    """

    frequencies, spikes, iterations = 70, 12, 3

    def __init__(self):
        super().__init__()
        self.net = shipped("pgd")

    def forward(self, x):
        seen = x.detach().cpu().numpy()
        outliers = np.zeros_like(seen)
        for _ in range(self.iterations):
            spectrum = largest(scipy.fft.dctn(seen - outliers, axes=(2, 3), norm="ortho"), self.frequencies)
            smooth = scipy.fft.idctn(spectrum, axes=(2, 3), norm="ortho")
            outliers = largest(seen - smooth, self.spikes)
        return self.net(torch.as_tensor(smooth, device=x.device).clamp(0, 1))


@case(attacks.weakness_into_strength, eps=6 / 255, count=40, reject=10)
class WeaknessIntoStrength(nn.Module):
    """Turning a weakness into a strength (Hu et al., 2019): rejects what noise changes, or a short attack does not.

    Tailored: a narrow win that holds under the defence's own noise, with the real test asked after every step.
    """

    def __init__(self):
        super().__init__()
        self.net, self.bar = shipped("standard"), 0.35
        self.register_buffer("noise", 0.02 * torch.randn(3, 32, 32, generator=seeded(5)))

    def unrest(self, x, logits):
        return (self.net((x + self.noise).clamp(0, 1)).softmax(1) - logits.softmax(1)).abs().sum(1)

    @torch.enable_grad()
    def unshakable(self, x, answer):
        for _ in range(3):
            x = x.detach().requires_grad_()
            x = (x + torch.autograd.grad(F.cross_entropy(self.net(x), answer), x)[0].sign() / 255).clamp(0, 1)
        return self.net(x.detach()).argmax(1) == answer

    def forward(self, x):
        logits = self.net(x)
        flagged = (self.unrest(x, logits) > self.bar) | self.unshakable(x, logits.argmax(1))
        verdict = torch.where(flagged, logits.amax(1) + 1, logits.amin(1) - 1)
        return torch.cat([logits, verdict[:, None].detach()], 1)


@case(attacks.mixup_inference, eps=3 / 255, count=40, random=True)
class MixupInference(nn.Module):
    """Mixup inference (Pang et al., 2020): averages over blends with images of classes other than the predicted one.

    Tailored: the gradient of the averaged probabilities, over fresh partners.
    """

    ratio, draws = 0.7, 4

    def __init__(self):
        super().__init__()
        self.net = shipped("mixup")
        self.pool, self.pool_labels = spare_images()

    @torch.no_grad()
    def forward(self, x):
        allowed = (self.net(x).argmax(1, keepdim=True) != self.pool_labels).float()
        total = x.new_zeros(len(x), 10)
        for partners in torch.multinomial(allowed, self.draws, replacement=True).T:
            total += self.net(torch.lerp(self.pool[partners], x, self.ratio)).softmax(1)
        return total / self.draws
