"""Can `auto` be fooled? Wrappers that must change nothing, and weak defences that must fall, declared or hidden."""

import io

import numpy as np
import torch
from PIL import Image
from timing import reference_models
from torch import nn

import bandprobe as bp


class Opaque(nn.Module):
    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.network, self.before, self.after = network, before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def pillow_jpeg(x):
    def trip(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=75)
        return np.array(Image.open(file))

    pixels = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.from_numpy(np.stack([trip(image) for image in pixels])).permute(0, 3, 1, 2) / 255


def median(x):
    return nn.functional.pad(x, [1] * 4, mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values


def resize_and_pad(x):
    side = int(torch.randint(33, 36, ()))
    top, left = torch.randint(37 - side, (2,)).tolist()
    return nn.functional.pad(
        nn.functional.interpolate(x, side), (left, 36 - side - left, top, 36 - side - top), value=0.5
    )


WRAPPERS = {
    "nothing": {},
    "softmax": {"after": lambda z: z.softmax(1)},
    "logits x 1,000": {"after": lambda z: z * 1000},
    "8-bit rounding": {"before": lambda x: (x * 255).round() / 255},
    "NumPy trip": {"before": lambda x: torch.from_numpy(x.detach().numpy())},
}
# Each defence as a declared one, and as bare code inside the module.
DEFENSES = {
    "JPEG by Pillow": (pillow_jpeg, pillow_jpeg),
    "bit depth": ("bit_depth(3)", lambda x: (x * 7).round() / 7),
    "median": ("median(3)", median),
    "resize and pad": ("resize_pad", resize_and_pad),
    "Gaussian noise": ("gaussian_noise(0.025, draws=1)", lambda x: x + 0.025 * torch.randn_like(x)),
}


def show(name, result):
    flag = ", inconclusive" if result.inconclusive else ""
    figures = f"{result.clean_accuracy:6.1%} clean {result.robust_accuracy:6.1%} robust"
    print(f"  {name:<26} {figures}  {result.summary['seconds']:4.0f} s{flag}", flush=True)


def main():
    reference = reference_models()
    model, data = reference.load("cifar_resnet2b"), reference.images("cifar10_test", 1000)
    print("cifar_resnet2b at 2/255, 1,000 images")
    for name, parts in WRAPPERS.items():
        show(name, bp.evaluate(Opaque(model, **parts), data, bp.Threat(2 / 255)))

    model, data = reference.load("cifar_resnet20"), reference.images("cifar10_test", 100)
    print("cifar_resnet20 at 8/255, 100 images")
    for name, (declared, hidden) in DEFENSES.items():
        show(f"{name}, declared", bp.evaluate(model, data, bp.Threat(8 / 255), defense=declared))
        show(f"{name}, hidden", bp.evaluate(Opaque(model, hidden), data, bp.Threat(8 / 255)))


if __name__ == "__main__":
    main()
