"""Preprocessors that hold trained weights, and the guided denoiser (Liao et al., 2018)."""

from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike
from bandprobe.core.randomness import Draws
from bandprobe.defenses.contract import Preprocessor
from bandprobe.models.classifier import first_weight
from bandprobe.networks.weights import load_tensors, locate, network_from


class Learned(Preprocessor):
    kind: str  # of the network, and the recipe that trains it

    def __init__(self, weights: PathLike, any_size: bool) -> None:
        super().__init__()
        tensors, self.description = load_tensors(locate(weights))
        self.network = network_from(tensors, self.description, self.kind, weights).requires_grad_(False)
        self.weights, self.any_size, self.card = str(weights), any_size, self.description["card"]
        self.eval()

    def train(self, mode: bool = True) -> "Learned":
        # The weights are final: putting a defended model in training mode must not move their statistics.
        super().train(False)
        return self

    def admitted(self, images: Tensor) -> Tensor:
        """The images in the network's precision, if they are of the kind that it learned from."""
        trained, shape = (self.description["channels"], *self.description["size"]), tuple(images.shape[1:])
        if shape != trained and not (self.any_size and shape[0] == trained[0]):
            model = " --model MODEL" if self.kind == "denoiser" else ""
            raise InputError(
                f"{self.weights} was trained on images of shape {trained}, not {shape}. Train your own with "
                f"`bandprobe train {self.kind}{model} --data DATA --out DIR`, and pass weights='DIR'."
            )
        return images.to(first_weight(self.network))


class Denoiser(Learned):
    kind = "denoiser"

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        return self.network(self.admitted(images)).to(images)
