"""PixelDefend (Song et al., 2018)."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.devices import as_float64
from bandprobe.core.files import PathLike
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import straight_through
from bandprobe.defenses.contract import checked_batch
from bandprobe.defenses.learned import Learned
from bandprobe.defenses.wavefront import purify
from bandprobe.networks.pixelcnn import PixelCNN

Method = Literal["greedy", "mean", "lbfgs"]


class PixelDefend(Learned):
    kind = "pixelcnn"
    backward = "surrogate"
    network: PixelCNN

    def __init__(self, eps: float, weights: PathLike, method: Method, spare: float, steps: int, any_size: bool) -> None:
        super().__init__(weights, any_size)
        self.reach, self.method, self.steps = int(eps * 255 + 1e-6), method, steps
        # Images that are likelier than this are left alone.
        self.threshold = float(self.network.reference.quantile(spare)) if spare else None

    def bits_per_dim(self, images: Tensor) -> Tensor:
        """Each image's negative log-likelihood per sub-pixel, in bits, after rounding to 8 bits."""
        x = self.admitted(checked_batch(images)).clamp(0, 1)
        rounded = straight_through((x * 255).round() / 255, x)
        per_call = max(1, 2**14 // x.shape[2:].numel()) if x.device.type == "cpu" else len(x)
        return torch.cat([self.network.bits_per_dim(part) for part in rounded.split(per_call)]).to(images.device)

    def p_value(self, images: Tensor) -> Tensor:
        """The permutation test against held-out training images: uniform on clean images, small on unlikely ones."""
        reference = self.network.reference
        as_unlikely = len(reference) - torch.searchsorted(reference, self.bits_per_dim(images).detach().to(reference))
        return ((1 + as_unlikely) / (1 + len(reference))).to(images.device)

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        rows = slice(None) if self.threshold is None else self.bits_per_dim(images) > self.threshold
        levels = (self.admitted(images)[rows].clamp(0, 1) * 255).round().long()
        result = images.clone()
        if len(levels):
            if self.method != "lbfgs":
                per_call = max(1, 2**12 // images.shape[3]) if images.device.type == "cpu" else len(levels)
                greedy = self.method == "greedy"
                parts = [purify(self.network, part, self.reach, greedy) for part in levels.split(per_call)]
            else:
                parts = [self._minimised(part) for part in levels.split(1)]
            result[rows] = torch.cat(parts).to(images) / 255
        return result

    def _minimised(self, levels: Tensor) -> Tensor:
        """L-BFGS-B on one image's likelihood, with the grey levels relaxed to real numbers."""
        from scipy.optimize import Bounds, minimize

        def bits_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.inference_mode(False), torch.enable_grad():
                x = torch.tensor(point).to(self.network.reference).view(levels.shape).requires_grad_()
                bits = self.network.bits_per_dim(x / 255).sum() * x.numel()
                return bits.item(), as_float64(torch.autograd.grad(bits, x)[0]).numpy().ravel()

        start = as_float64(levels).numpy().ravel()
        bounds = Bounds((start - self.reach).clip(0, 255), (start + self.reach).clip(0, 255))
        found = minimize(
            bits_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": self.steps}
        )
        return torch.from_numpy(found.x).round().view(levels.shape).to(levels)
