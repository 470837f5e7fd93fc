"""Defences of the kinds in "Evaluating the Adversarial Robustness of Adaptive Test-time Defenses" (Croce et al., 2022).

The equilibrium layer stands for the family of ODE-like defences.
"""

import torch
import torch.nn.functional as F
from torch import nn

from . import attacks
from .case import case
from .materials import features, shipped


@case(attacks.hedge, eps=8 / 255, count=40, random=True)
class Hedge(nn.Module):
    """Hedge defence (Wu et al., 2021): from a random start, ascends the sum of the losses of all classes.

    Tailored: the bare network with the whole budget, then its gradient at the purified image.
    """

    radius = 8 / 255

    def __init__(self):
        super().__init__()
        self.net = shipped("pgd")

    def purify(self, x):
        x = x.detach()
        moved = (x + torch.empty_like(x).uniform_(-self.radius, self.radius)).clamp(0, 1)
        for _ in range(3):
            with torch.enable_grad():
                moved.requires_grad_()
                (slope,) = torch.autograd.grad(-self.net(moved).log_softmax(1).sum(), moved)
            moved = torch.clamp(moved.detach() + self.radius / 2 * slope.sign(), x - self.radius, x + self.radius)
            moved.clamp_(0, 1)
        return moved

    def forward(self, x):
        return self.net(self.purify(x))


@case(attacks.contrastive_purifier, eps=2 / 255, count=40)
class ContrastivePurifier(nn.Module):
    """Self-supervised purification (Mao et al., 2021): moves the image until its features match its mirror image's.

    Tailored: fools the image and its mirror image together, then the same at the purified image.
    """

    def __init__(self):
        super().__init__()
        self.net = shipped("standard")

    def repair(self, x):
        change = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            with torch.enable_grad():
                image = x.detach() + change
                F.cosine_similarity(features(self.net, image), features(self.net, image.flip(3))).sum().backward()
            change.data.add_(change.grad.sign(), alpha=1.5 / 255)
            change.grad.zero_()
        return change.data

    def forward(self, x):
        return self.net((x + self.repair(x)).clamp(0, 1))


@case(attacks.stable_equilibria, eps=0.75, norm="l2")
class StableEquilibria(nn.Module):
    """A neural ODE with one stable equilibrium per class (Kang et al., 2021), integrated until the features rest.

    Tailored: the network without the ODE.
    """

    def __init__(self):
        super().__init__()
        self.net = shipped("pgd")
        head = self.net.network.head
        self.register_buffer("equilibria", (8 * torch.eye(10) - head.bias) @ torch.linalg.pinv(head.weight).T)

    def field(self, state):
        return (6 * self.net.network.head(state)).softmax(1) @ self.equilibria - state

    def forward(self, x):
        state = features(self.net, x)
        for _ in range(200):
            velocity = self.field(state + 0.25 * self.field(state))
            state = state + 0.5 * velocity
            if velocity.abs().max() < 1e-4:
                break
        # A solver's result means nothing below its tolerance.
        return self.net.network.head(state.round(decimals=3))
