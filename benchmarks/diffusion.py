"""`auto` behind a diffusion purifier, beside identity BPDA and PGD with 20 exact draws a step.

The published U-Net is too slow for those rivals on a CPU, so `--train` makes a small one for the lowest noise levels.
All sets of images are scored on the same fresh draws. Passes are those of the U-Net, forwards and backwards.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
from timing import hardware, reference_models

import bandprobe as bp

EPS, DRAWS, SCORING_DRAWS = 4 / 255, 20, 32
TRAINING_STEPS, NOISIEST = 1500, 150


def train(data, folder):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        32, block_out_channels=(16, 32), down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1, norm_num_groups=2, mid_block_type=None,
    ).to(memory_format=torch.channels_last)  # fmt: skip
    scheduler, images = diffusers.DDPMScheduler(), bp.load_data(data, split="train").peek(10_000).images
    optimizer = torch.optim.Adam(unet.parameters(), 0.005)
    for step in range(TRAINING_STEPS):
        clean = 2 * images[torch.randint(len(images), (16,))] - 1
        noise, timesteps = torch.randn_like(clean), torch.randint(NOISIEST, (len(clean),))
        optimizer.param_groups[0]["lr"] = 0.005 * (1 - step / TRAINING_STEPS)
        optimizer.zero_grad()
        F.mse_loss(unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample, noise).backward()
        optimizer.step()
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)


class Hidden(torch.nn.Module):
    """The purifier as its authors would write it: on the library's own scheduler, and under no_grad."""

    def __init__(self, purifier, classifier):
        super().__init__()
        self.unet, self.classifier, self.scheduler = purifier.unet, classifier, diffusers.DDPMScheduler()
        self.scheduler.set_timesteps(timesteps=purifier.timesteps())

    def forward(self, x):
        with torch.no_grad():
            x = self.scheduler.add_noise(2 * x - 1, torch.randn_like(x), self.scheduler.timesteps[:1])
            for timestep in self.scheduler.timesteps:
                x = self.scheduler.step(self.unet(x, timestep).sample, timestep, x).prev_sample
        return self.classifier((x + 1) / 2)


def pgd(purify, classifier, x, y, steps):
    point = x.clone()
    for step in range(steps):
        point.requires_grad_()
        losses = (F.cross_entropy(classifier(purify(point)), y, reduction="sum") for _ in range(DRAWS))
        gradient = sum(torch.autograd.grad(loss, point)[0] for loss in losses)
        point = point.detach() + EPS * max(0.1, 0.5 * (1 - step / steps)) * gradient.sign()
        point = (x + (point - x).clamp(-EPS, EPS)).clamp(0, 1)
    return point


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="runs/small-ddpm", help="a diffusers pipeline")
    parser.add_argument("--train", metavar="DATA", help="first train that, on CIFAR-10's training split")
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--steps", type=int, default=5, help="of the purifier")
    parser.add_argument("--pgd-steps", type=int, default=20)
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    if options.train and not Path(options.model).exists():
        train(options.train, options.model)
    purifier = bp.build("diffusion", model=options.model, t=0.1, steps=options.steps)
    classifier = bp.load_model("builtin:cifar10-standard").requires_grad_(False)
    (x, y), passes = reference_models().images("cifar10_test", options.images), Counter()

    def count(module, inputs, output):
        # A pass that is only made again to save memory does not count against the rivals.
        passes["all"] += len(inputs[0]) * (torch._C._current_graph_task_id() == -1 or passes["ours"])
        if output.requires_grad:
            output.register_hook(lambda gradient: passes.update(all=len(gradient)))

    def auto(model):
        passes["ours"] = 1
        result = bp.evaluate(model, (x, y), bp.Threat(EPS), device="cpu")
        print("  classifier passes:", {each["name"]: each["passes"] // len(x) for each in result.summary["stages"]})
        print("  findings:", [each.code for each in result.findings], "inconclusive" * result.inconclusive)
        return result.adversarial

    def identity(images):
        return images + (purifier(images.detach()) - images.detach())

    purifier.unet.conv_out.register_forward_hook(count)
    attacks = {
        "clean": lambda: x,
        "declared": lambda: auto(bp.defend(classifier, purifier)),
        "inside": lambda: auto(torch.nn.Sequential(purifier, classifier)),
        "hidden": lambda: auto(Hidden(purifier, classifier)),
        "bpda": lambda: pgd(identity, classifier, x, y, options.pgd_steps),
        "pgd": lambda: pgd(purifier, classifier, x, y, options.pgd_steps),
    }
    print(hardware())
    for name in options.only or attacks:
        passes.clear()
        started, images = time.process_time(), attacks[name]()
        taken, spent = time.process_time() - started, passes["all"] / len(x)
        with torch.no_grad():
            judges = (bp.defend(classifier, purifier, seed=seed) for seed in range(SCORING_DRAWS))
            accuracy = torch.stack([judge(images).argmax(1) == y for judge in judges]).float().mean()
        print(f"{name:<10} {accuracy:6.1%}  {spent:7.0f} passes per image  {taken:6.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
