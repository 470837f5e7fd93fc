"""Projected gradient ascent for the tailored attacks. It shares no code with bandprobe's attacks."""

import torch
import torch.nn.functional as F


def lengths(v):
    return torch.linalg.vector_norm(v, dim=(1, 2, 3), keepdim=True) + 1e-20


def stepped(case, clean, images, direction, size):
    if case.norm == "linf":
        change = (images - clean + size * direction.sign()).clamp(-case.eps, case.eps)
    else:
        change = (images - clean + size * direction / lengths(direction)).renorm(2, 0, case.eps)
    return (clean + change).clamp(0, 1)


def lead(logits, labels, aims):
    """Positive where the attacker wins: the aim over all other classes, or without one any class over the label."""
    own = F.one_hot(labels if aims is None else aims, logits.shape[1]).bool()
    gap = logits[own] - (3 * logits).masked_fill(own, -torch.inf).logsumexp(1) / 3
    return -gap if aims is None else gap


class Search:
    """Keeps, for each image, the candidate that did best against the real model."""

    def __init__(self, case, model):
        self.case, self.model = case, model
        self.x, self.y = case.data()
        self.best = self.x.clone()
        self.left = case.withstood(model, self.x, self.y, 12)

    def offer(self, rows, images):
        held = self.case.withstood(self.model, images, self.y[rows], 12)
        # On a tie the later candidate is likelier to hold up on fresh draws than the clean image.
        better = held <= self.left[rows]
        self.best[rows[better]], self.left[rows[better]] = images[better], held[better]

    def follow(self, scores, steps=30, rivals=2, draws=1, every=2):
        """Ascends the lead under `scores`, a differentiable stand-in for the model."""

        def gain(images, labels, aims):
            value = lead(scores(images), labels, aims)
            # Draws that are already won should not drown those that are not.
            return F.logsigmoid(2 * value) if self.case.random else value

        self.climb(gain, scores, steps, rivals, draws, every)

    def climb(self, gain, scores, steps=30, rivals=2, draws=1, every=2):
        """Ascends gain(images, labels, aims) with no aim, then at the classes that `scores` ranks next."""
        if self.case.targeted:
            plans = [self.case.targets(self.y)]
        else:
            with torch.no_grad():
                ranked = scores(self.x).scatter(1, self.y[:, None], -torch.inf).argsort(1, descending=True)
            plans = [None, *ranked.T[:rivals]]
        for aims in plans:
            self._ascend(gain, aims, steps, draws, every)

    def _ascend(self, gain, aims, steps, draws, every):
        images, momentum = self.x.clone(), torch.zeros_like(self.x)
        for step in range(1, steps + 1):
            rows = self.left.nonzero()[:, 0]
            if not len(rows):
                return
            point, slope = images[rows].requires_grad_(), 0
            for _ in range(draws):
                total = gain(point, self.y[rows], None if aims is None else aims[rows]).sum()
                slope = slope + torch.autograd.grad(total, point)[0].nan_to_num(0, 0, 0)
            momentum[rows] = (0.8 if self.case.random else 0.5) * momentum[rows] + slope / lengths(slope)
            size = self.case.eps * (0.04 + 0.6 * (1 - step / steps) ** 2)
            images[rows] = stepped(self.case, self.x[rows], images[rows], momentum[rows], size)
            if step == steps or (not self.case.random and step % every == 0):
                self.offer(rows, images[rows])


def naive_pgd(case, model, steps=20):
    """Cross-entropy PGD on the model as it is, or None where it has no gradient to follow."""
    x, y = case.data()
    images = x
    for _ in range(steps):
        point = images.clone().requires_grad_()
        scores = model(point.clone())
        if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01:
            scores = (scores + 1e-30).log()
        loss = -F.cross_entropy(scores, case.targets(y)) if case.targeted else F.cross_entropy(scores, y)
        try:
            (slope,) = torch.autograd.grad(loss, point)
        except RuntimeError:
            return None
        images = stepped(case, x, images, slope.nan_to_num(0, 0, 0), case.eps / 4)
    return images
