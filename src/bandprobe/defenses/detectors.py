"""Detectors: a suspicion score per image, and a threshold calibrated on clean images."""

import copy
import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.losses import log_odds
from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import Count, Fraction, register, resolved
from bandprobe.core.usercode import ModelHandle, blamed, takes_model, with_model
from bandprobe.data.arrays import as_floats, as_images
from bandprobe.data.loading import load_data
from bandprobe.data.matching import matched
from bandprobe.defenses.catalog import PIXELCNN, mixup_inference, split_defenses
from bandprobe.defenses.contract import Defense, Pipeline, draws_for_call
from bandprobe.defenses.mixup import MixupInference, Mode, Pool
from bandprobe.defenses.pixeldefend import PixelDefend
from bandprobe.models.adapter import Adapter
from bandprobe.models.borrowing import borrowed
from bandprobe.models.classifier import Model, first_weight, info_of
from bandprobe.models.loading import as_model
from bandprobe.networks.weights import load_tensors, locate, save_tensors

FILE = "detector.safetensors"


class Detector(nn.Module):
    """Calibrate it once, and it then maps a batch of images to a flag for each."""

    spec: str
    files: tuple[Path, ...] = ()  # that it reads
    random = False
    uses_model = True

    def __init__(self) -> None:
        super().__init__()
        self.model: Model | None = None
        self.threshold: float | None = None
        self.false_positive_rate: float | None = None

    def statistic(self, inner: Pipeline, images: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        """Differentiable, and higher for more suspicious images. `logits` are the model's own on them."""
        raise NotImplementedError

    def outputs(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        """The model's logits, with the score as one more column."""
        logits = inner(images, draws)
        return torch.cat([logits, self.statistic(inner, images, logits, draws)[:, None].to(logits)], 1)

    def explained(self, inner: Pipeline, clean: Tensor, attacked: Tensor, draws: Draws) -> dict[str, Tensor]:
        """The parts of the change that it sees in each class's probability, if it can name any."""
        return {}

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and options from which `restored` makes this detector again."""
        return {}, {}

    @classmethod
    def restored(cls, tensors: dict[str, Tensor], options: dict[str, Any], path: Path) -> "Detector":
        return cls()

    def score(self, images: Tensor, seed: int | None = None) -> Tensor:
        images = as_floats(as_images(images))
        return self._score(images, draws_for_call(images, seed))

    def _score(self, images: Tensor, draws: Draws) -> Tensor:
        if self.model is None and self.uses_model:
            raise InputError("The detector does not know its model yet. Call detector.calibrate(model, clean_data).")
        with borrowed([] if self.model is None else [self.model]):
            bare, defenses = split_defenses(self.model or nn.Identity())
            inner = Pipeline(Adapter(bare), defenses)
            return self.statistic(inner, images, inner(images, draws) if self.uses_model else images, draws)

    def flag(self, images: Tensor, seed: int | None = None) -> Tensor:
        if self.threshold is None:
            raise InputError("The detector has no threshold yet. Call detector.calibrate(model, clean_data).")
        return self.score(images, seed) > self.threshold

    def forward(self, images: Tensor) -> Tensor:
        return self.flag(images)

    def calibrate(self, model: Model | str, data: Any, false_positive_rate: float = 0.05, seed: int = 0) -> Self:
        """Set the threshold on clean images that the model was not trained on."""
        self.model = as_model(model)
        images, device = load_data(data, self.model, split="train"), first_weight(self.model).device
        check_calibration(len(images), false_positive_rate)
        with borrowed([self.model]):
            images, *_ = matched(images, Adapter(split_defenses(self.model)[0]), device)
        batches = ((batch.images.to(device), batch.ids.to(device)) for batch in images.batches(64))
        self.set_threshold(torch.cat([self._score(x, Draws.of(seed, ids)) for x, ids in batches]), false_positive_rate)
        return self

    def set_threshold(self, clean_scores: Tensor, false_positive_rate: float) -> None:
        if clean_scores.isnan().any():
            raise InputError(f"The detector {self.spec} gives NaN for clean images. Check it on a few.")
        # The order statistic above which a new clean image falls with at most this probability.
        rank = math.ceil((len(clean_scores) + 1) * (1 - false_positive_rate) - 1e-9)
        self.threshold = float(clean_scores.sort().values[rank - 1])
        self.false_positive_rate = false_positive_rate

    def save(self, path: PathLike) -> None:
        """One safetensors file with the threshold and the density model or pool. The classifier is only named."""
        if self.threshold is None or self.model is None:
            raise InputError("The detector has no threshold yet. Calibrate it before you save it.")
        tensors, options = self.stored()
        saved = {"kind": type(self).__name__, "spec": self.spec, "threshold": self.threshold}
        saved.update(rate=self.false_positive_rate, model=info_of(self.model).name, weights=_weights_of(self.model))
        save_tensors(Path(path) / FILE if Path(path).is_dir() else Path(path), tensors, {**options, "detector": saved})


def check_calibration(count: int, false_positive_rate: float) -> None:
    if not isinstance(false_positive_rate, float) or not 0 < false_positive_rate < 1:
        raise InputError(f"The false-positive rate is {quoted(false_positive_rate)}. Give a share such as 0.05.")
    if count < (needed := math.ceil(1 / false_positive_rate - 1e-9) - 1):
        raise InputError(
            f"A false-positive rate of {false_positive_rate:g} needs at least {needed} clean images to calibrate on, "
            f"and there are {count}. Give more."
        )


def _weights_of(model: Model) -> str:
    return fingerprint(model.parameters() if isinstance(model, nn.Module) else ())


class Confidence(Detector):
    def statistic(self, inner: Pipeline, images: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        # Log-odds rank images as the top probability does, but do not round to a tie near 1.
        return log_odds(logits, Criterion(logits.argmax(1)))


class Likelihood(Detector):
    uses_model = False

    def __init__(self, weights: PathLike, any_size: bool) -> None:
        super().__init__()
        self.density = PixelDefend(0.0, weights, "greedy", 0.0, 1, any_size)

    def statistic(self, inner: Pipeline, images: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        # The p-value falls as this rises, but ties at its smallest value and has no gradient.
        return self.density.bits_per_dim(images)

    def p_value(self, images: Tensor) -> Tensor:
        return self.density.p_value(images)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.density.network.state_dict(), {**self.density.description, "any_size": self.density.any_size}

    @classmethod
    def restored(cls, tensors: dict[str, Tensor], options: dict[str, Any], path: Path) -> Detector:
        return cls(path, options["any_size"])


class MixupGap(Detector):
    random = True

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer: MixupInference = mixer

    def statistic(self, inner: Pipeline, images: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        return self.mixer.gap(self.mixer.mode, inner, images, logits.log_softmax(1), draws)

    def explained(self, inner: Pipeline, clean: Tensor, attacked: Tensor, draws: Draws) -> dict[str, Tensor]:
        return self.mixer.condition(inner, clean, attacked, draws)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        pool, mode = self.mixer.pool, self.mixer.mode
        return {"images": pool.images, "counts": pool.counts}, {"mode": mode, "settings": self.mixer.settings[mode]}

    @classmethod
    def restored(cls, tensors: dict[str, Tensor], options: dict[str, Any], path: Path) -> Detector:
        pool, (weight, count) = Pool(None, len(tensors["images"])), options["settings"]
        pool.images, pool.counts = tensors["images"], tensors["counts"]
        return cls(MixupInference(pool, options["mode"], weight, count, 0.0, None))


class OwnDetector(Detector):
    """A user's function from images to a score for each. If its first parameter is `model`, it is handed that."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.handle, self.uses_model = ModelHandle(), takes_model(function)
        self.function = with_model(function, self.handle) if self.uses_model else function
        self.random = getattr(self.function, "random", False) is True

    def statistic(self, inner: Pipeline, images: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        self.handle.point_at(inner, draws)
        try:
            with blamed(f"The detector {self.spec}"):
                scores, self.shape = self.function(images.clone()), images.shape[1:]
        finally:
            del self.handle.classify  # the model is no part of the detector, nor of its fingerprint
        if tuple(getattr(scores, "shape", ())) not in ((len(images),), (len(images), 1)):
            raise InputError(f"The detector {self.spec} must return one score per image, higher if more suspicious.")
        return torch.as_tensor(scores).reshape(-1).to(images)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Two made-up images and their scores, by which the same function is known again."""
        images = Draws.of(0, torch.arange(2)).uniform(*self.shape).to(first_weight(self.model or self).device)
        return {"images": images, "scores": self.score(images, seed=0)}, {}

    def check(self, tensors: dict[str, Tensor]) -> None:
        scores = self.score(tensors["images"].to(first_weight(self.model or self).device), seed=0).cpu()
        if not self.random and not torch.allclose(scores, tensors["scores"], rtol=0.01, atol=1e-6):
            raise InputError(f"That is not the {self.spec} that was calibrated. Give that one, or calibrate it again.")


class Rejecting(Defense):
    """A model and its detector as one classifier, whose added last output leads where the detector flags the image."""

    def __init__(self, detector: Detector, gain: float) -> None:
        """`gain` turns the detector's score into logits."""
        super().__init__()
        self.detector, self.gain, self.spec, self.random = detector, gain, detector.spec, detector.random

    def is_opaque(self) -> bool:
        return isinstance(self.detector, OwnDetector)

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        assert self.detector.threshold is not None
        outputs = self.detector.outputs(inner, images, draws)
        logits, excess = outputs[:, :-1], outputs[:, -1:] - self.detector.threshold
        return torch.cat([logits, logits.amax(1, keepdim=True) + self.gain * excess], 1)


def as_detector(given: Any) -> Detector:
    """A detector that the caller may calibrate without touching the user's."""
    detector, name = resolved(given, "detector")
    if not callable(detector):
        raise InputError(f"{quoted(given)} is not a detector. Give a spec, or a function from images to scores.")
    if isinstance(detector, Detector):
        detector = copy.deepcopy(detector, {id(detector.model): None}) if detector is given else detector
    else:
        detector = OwnDetector(detector)
    detector.spec = name
    return detector


@register("detector")
def confidence() -> Detector:
    """Flags images on which the model is unsure: the baseline."""
    return Confidence()


@register("detector")
def pixelcnn(weights: str | Path = PIXELCNN, any_size: bool = False) -> Detector:
    """Flags images with a small PixelCNN p-value (Song et al., 2018)."""
    return Likelihood(weights, any_size)


def _gap(mode: Mode, pool: Any, lam: float | None, draws: int | None) -> Detector:
    return MixupGap(mixup_inference(mode, pool, lam, draws))


@register("detector")
def mi_pl(pool: Any = None, lam: Fraction | None = None, draws: Count | None = None) -> Detector:
    """Flags images whose prediction weakens when mixed with images of the predicted class (Pang et al., 2020)."""
    return _gap("pl", pool, lam, draws)


@register("detector")
def mi_ol(pool: Any = None, lam: Fraction | None = None, draws: Count | None = None) -> Detector:
    """Flags images whose prediction weakens when mixed with images of other classes (Pang et al., 2020)."""
    return _gap("ol", pool, lam, draws)


def load_detector(path: PathLike, model: Model | str | None = None, detector: Any = None) -> Detector:
    """A detector that `save` or `bandprobe detect` wrote. `model` is the classifier that it was calibrated with.

    The file holds no code, so a detector of your own must be given again as `detector`.
    """
    file = locate(Path(path) / FILE if Path(path).is_dir() else path)
    tensors, options = load_tensors(file)
    kinds: dict[str, type[Detector]] = {kind.__name__: kind for kind in (Confidence, Likelihood, MixupGap)}
    if not (saved := options.get("detector")):
        raise InputError(f"{file} holds no detector. Give a file from Detector.save or `bandprobe detect`.")
    if saved["kind"] not in kinds and detector is None:
        raise InputError(f"{file} holds only the threshold of your {saved['spec']}. Pass that as detector= too.")
    detector = (
        kinds[saved["kind"]].restored(tensors, options, file) if saved["kind"] in kinds else as_detector(detector)
    )
    detector.files = (file.resolve(),)
    detector.spec, detector.threshold, detector.false_positive_rate = saved["spec"], saved["threshold"], saved["rate"]
    # Any other name could be a Python file, and a saved detector must not be able to run code.
    model = saved["model"] if model is None and saved["model"].startswith("builtin:") else model
    if model is None and detector.uses_model:
        raise InputError(f"This detector reads the scores of {saved['model']}. Pass that model to load_detector too.")
    detector.model = None if model is None else as_model(model)
    if detector.uses_model and detector.model is not None and _weights_of(detector.model) != saved["weights"]:
        raise InputError(f"The detector was calibrated with other weights ({saved['model']}). Calibrate it again.")
    if isinstance(detector, OwnDetector):
        detector.check(tensors)
    return detector
