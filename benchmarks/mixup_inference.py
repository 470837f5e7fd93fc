"""Does the gain of Mixup Inference on the interpolated model survive an attack written for it, at ten times the passes?

The tailored attack follows Tramer et al. 2020: it averages the gradient over blends. It tries every class on each
image that `auto` left standing on some draw. All images are then scored on the same fresh draws.
"""

import argparse

import torch
from timing import hardware, reference_models

import bandprobe as bp

EPS, WEIGHT, CLASSES = 8 / 255, 0.6, 10
STEPS, DEFENSE_DRAWS, SCORING_ROUNDS = 50, 30, 20


class Blended:
    """The defence, written again: log-probabilities averaged over blends with images of the classes not predicted."""

    def __init__(self, model, pool, labels):
        self.model, self.pool, self.labels, self.passes = model, pool, labels, 0

    def __call__(self, images, draws):
        predicted = self.model(images.detach()).argmax(1)
        partners = self.pool[(self.labels != predicted[:, None]).float().multinomial(draws, replacement=True)]
        blends = partners.lerp(images[:, None], WEIGHT)
        self.passes += len(images) * (1 + draws * (1 + images.requires_grad))
        return self.model(blends.flatten(0, 1)).log_softmax(1).unflatten(0, (-1, draws)).mean(1)

    @torch.no_grad()
    def accuracy(self, images, labels):
        """Per image."""
        rounds = [self(images, DEFENSE_DRAWS).argmax(1) == labels for _ in range(SCORING_ROUNDS)]
        return torch.stack(rounds).float().mean(0)


def tailored(defended, image, label, draws):
    """One candidate for each other class, by momentum descent on the margin with a shrinking step."""
    targets = torch.tensor([each for each in range(CLASSES) if each != label])
    point = image.repeat(len(targets), 1, 1, 1)
    velocity = torch.zeros_like(point)
    for step in range(STEPS):
        scores = defended(point.requires_grad_(), draws)
        margin = scores[:, label] - scores.gather(1, targets[:, None])[:, 0]
        velocity = 0.5 * velocity + torch.autograd.grad(margin.sum(), point)[0]
        point = point.detach() - EPS * (1 - step / STEPS) ** 2 * velocity.sign()
        point = point.clamp(image - EPS, image + EPS).clamp(0, 1)
    with torch.no_grad():
        scores = defended(point, 10 * DEFENSE_DRAWS)
    return point[(scores[:, label] - scores.index_fill(1, label, -torch.inf).amax(1)).argmin()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", help="the CIFAR-10 training images")
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    x, y = reference_models().images("cifar10_test", options.images)
    model, pool = bp.load_model("builtin:cifar10-interpolated"), bp.load_data(options.pool, limit=10_000)
    pool = pool.read(range(len(pool)))
    defended = Blended(model, pool.images, pool.labels)
    bare = bp.evaluate(model, (x, y), bp.Threat(EPS))
    defense = f"mixup_inference(ol, pool={options.pool!r}, lam={WEIGHT})"
    auto = bp.evaluate(model, (x, y), bp.Threat(EPS), defense=defense)
    spent = sum(auto.summary["passes"].values())
    torch.manual_seed(0)
    images = auto.adversarial.clone()
    before = torch.cat([defended.accuracy(*part) for part in zip(images.split(10), y.split(10), strict=True)])
    standing = before.nonzero()[:, 0].tolist()
    draws, defended.passes = -(-10 * spent // (2 * STEPS * (CLASSES - 1) * len(standing))), 0
    for row in standing:
        images[row] = tailored(defended, x[row], y[row], int(draws))
    effort = defended.passes / spent
    after = torch.cat([defended.accuracy(*part) for part in zip(images.split(10), y.split(10), strict=True)])
    print(hardware())
    print(f"bare {bare.robust_accuracy:.1%}; defended: auto {before.mean():.1%}, tailored {after.mean():.1%}")
    print(f"the lower of the two per image {before.minimum(after).mean():.1%}; {effort:.1f} times the passes of auto")


if __name__ == "__main__":
    main()
