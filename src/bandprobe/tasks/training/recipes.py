"""What to train, and on which loss."""

import copy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import scipy.special
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.loop import GradientAttack
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import Positive, register
from bandprobe.core.rows import per_row
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Classifier, ModelInfo
from bandprobe.models.heads import last_layer, resize_head
from bandprobe.networks.convolutional import ConvNet, UNet
from bandprobe.networks.pixelcnn import PixelCNN
from bandprobe.tasks.training.contract import Job, Recipe, Trainee

Width = Annotated[int, Field(ge=1, le=1024)]
Depth = Annotated[int, Field(ge=1, le=64)]
REFERENCE_IMAGES = 5000


@dataclass
class Classification(Recipe):
    """Cross-entropy on the clean batch, the attacked batch or both, mixed up if `alpha` is given."""

    width: int
    depth: int
    clean: bool = True
    attacks: bool = False
    alpha: float | None = None
    sigma: float = 0.0  # of Gaussian noise on every image

    def start(self, job: Job) -> Trainee:
        channels, height, width = job.shape
        described: dict[str, Any] = {"classes": job.classes, "class_names": job.data.class_names}
        if job.model is None:
            architecture = {"channels": channels, "classes": job.classes, "width": self.width, "depth": self.depth}
            network = ConvNet(**architecture).to(memory_format=torch.channels_last)
            info = ModelInfo(channels=channels, size=(height, width), outputs="logits", **described)
            classifier = Classifier(network, info, [0.5], [0.25])
            return Trainee(network, {"kind": "convnet", **architecture}, classifier, sigma=self.sigma)
        model, info = job.model, job.model.info
        if not isinstance(model.network, nn.Module) or not last_layer(model.network):
            raise InputError("The model has no layers to train. Give a torch.nn.Module.")
        if info.classes != job.classes:
            resize_head(model.network, job.classes)
            info = replace(info, **described, among=None)
        if not any(weight.requires_grad for weight in model.parameters()):
            model.requires_grad_()
        model.info = replace(
            info, class_names=info.class_names or job.data.class_names, size=info.size or (height, width)
        )
        architecture = copy.copy(model.architecture)
        if architecture["kind"] == "convnet":
            architecture["classes"] = job.classes
        return Trainee(model.network, architecture, model, sigma=self.sigma)

    def loss(self, job: Job, trainee: Trainee, images: Tensor, labels: Tensor, draws: Draws) -> Tensor:
        assert trainee.classifier is not None
        model = trainee.classifier.train()
        if self.sigma:
            images = images.add(draws.fork("noise").normal(*images.shape[1:]).to(images), alpha=self.sigma)
        halves = [images] if self.clean else []
        if self.attacks:
            halves.append(job.attacked([model, *job.sources], images, Criterion(labels), draws))
        wanted = F.one_hot(labels, job.classes).to(images)
        if self.alpha:
            quantiles = draws.fork("share").uniform().cpu().numpy()
            share = torch.from_numpy(scipy.special.betaincinv(self.alpha, self.alpha, quantiles)).to(images)
            # The batch is shuffled, so the next image is a random partner.
            *halves, wanted = (part.roll(1, 0).lerp(part, per_row(share, part)) for part in (*halves, wanted))
        smoothing = 0.0 if self.attacks or self.alpha or self.sigma else 0.1
        logits, wanted = Adapter(model)(torch.cat(halves)), wanted.repeat(len(halves), 1)
        return F.cross_entropy(_competing(logits, model), _competing(wanted, model), label_smoothing=smoothing)


def _competing(scores: Tensor, model: Classifier) -> Tensor:
    """A loss must give no weight to a class that cannot win."""
    return scores[:, list(model.info.among)] if model.info.among else scores


@dataclass(frozen=True)
class Disagreement(Criterion):
    """With the logits on the clean images, which the attack is to move away from."""

    clean: Tensor = field(kw_only=True)

    def __getitem__(self, rows: Tensor | slice) -> "Disagreement":
        return replace(super().__getitem__(rows), clean=self.clean[rows])  # type: ignore[call-arg, return-value]


def divergence(logits: Tensor, clean: Tensor) -> Tensor:
    """Per image, KL(clean || attacked)."""
    return F.kl_div(logits.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


@dataclass
class Trades(Classification):
    """Cross-entropy on the clean batch, and `beta` times how far an attack can move the model's answers from those."""

    attacks: bool = True
    beta: float = 6.0

    def start(self, job: Job) -> Trainee:
        if job.sources or not isinstance(job.attack, GradientAttack):
            raise InputError(
                "trades follows its own loss on the model itself. Give an attack such as pgd, and no source."
            )
        return super().start(job)

    def loss(self, job: Job, trainee: Trainee, images: Tensor, labels: Tensor, draws: Draws) -> Tensor:
        model = trainee.classifier
        assert model is not None and isinstance(job.attack, GradientAttack)

        def moved(logits: Tensor, criterion: Criterion) -> Tensor:
            assert isinstance(criterion, Disagreement)
            return divergence(_competing(logits, model), _competing(criterion.clean, model))

        with torch.no_grad():
            criterion = Disagreement(labels, clean=Adapter(model.eval())(images))
        # The divergence has no slope at the clean image, so the attack must start beside it.
        job = replace(job, attack=replace(job.attack, loss=moved, random_start=True))
        both = torch.cat([images, job.attacked([model], images, criterion, draws)])
        clean, attacked = _competing(Adapter(model.train())(both), model).chunk(2)
        wanted = _competing(F.one_hot(labels, job.classes).to(clean), model)
        return F.cross_entropy(clean, wanted) + self.beta * divergence(attacked, clean).mean()


@dataclass
class Density(Recipe):
    width: int
    depth: int
    components: int
    epochs, batch_size, rate, needs_labels, shift = 2, 16, 0.012, False, False

    def start(self, job: Job) -> Trainee:
        if job.model is not None:
            raise InputError("The pixelcnn recipe builds its own network. Leave out --model.")
        if len(job.data) < 10:
            raise InputError(f"A density model needs at least 10 images, and there are {len(job.data)}. Give more.")
        # Images that the model never saw make the p-value of a new clean image uniform.
        held_out = job.data.sample(min(REFERENCE_IMAGES, len(job.data) // 10), job.seed)
        sizes = {"width": self.width, "depth": self.depth, "components": self.components}
        architecture = {"channels": job.shape[0], **sizes, "references": len(held_out)}
        trainee = Trainee(
            PixelCNN(**architecture), {"kind": "pixelcnn", **architecture}, None, job.data.subset(held_out)
        )
        kept = torch.ones(len(job.data), dtype=torch.bool).index_fill(0, torch.from_numpy(held_out), False)
        job.data = job.data.subset(kept.nonzero()[:, 0].numpy())
        return trainee

    def loss(self, job: Job, trainee: Trainee, images: Tensor, labels: Tensor, draws: Draws) -> Tensor:
        assert isinstance(trainee.network, PixelCNN)
        return trainee.network.bits_per_dim((images * 255).round() / 255).mean()

    def finish(self, trainee: Trainee, device: torch.device) -> None:
        assert isinstance(trainee.network, PixelCNN) and trainee.held_out is not None
        grids = ((batch.images.to(device) * 255).round() / 255 for batch in trainee.held_out.batches(self.batch_size))
        trainee.network.reference.copy_(torch.cat([trainee.network.bits_per_dim(grid) for grid in grids]).sort().values)


@dataclass
class Denoising(Recipe):
    guidance: str
    width: int
    epochs, batch_size, rate, attacks = 2, 64, 0.03, True

    def start(self, job: Job) -> Trainee:
        if job.model is None:
            raise InputError("The denoiser learns from a classifier. Name the one it will protect with --model.")
        job.model.eval().requires_grad_(False)
        architecture = {"channels": job.shape[0], "width": self.width}
        network = UNet(**architecture).to(memory_format=torch.channels_last)
        return Trainee(network, {"kind": "denoiser", **architecture})

    def loss(self, job: Job, trainee: Trainee, images: Tensor, labels: Tensor, draws: Draws) -> Tensor:
        assert job.model is not None
        # A seventh of the images stay clean, some get the whole budget, and the rest any share of it.
        strength = (draws.fork("strength").uniform(1, 1, 1) * 1.75 - 0.25).clamp(0, 1).to(images)
        noisy = images.lerp(job.attacked([job.model, *job.sources], images, Criterion(labels), draws), strength)
        with torch.no_grad():
            wanted = self._guide(job.model, images)
        return F.l1_loss(self._guide(job.model, trainee.network(noisy)), wanted)

    def _guide(self, model: Classifier, images: Tensor) -> Tensor:
        if self.guidance == "pixel":
            return images
        return Adapter(model)(images) if self.guidance == "logit" else _last_feature_map(model, images)


def _last_feature_map(model: Classifier, images: Tensor) -> Tensor:
    latest: dict[str, Tensor] = {}

    def note(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[-2:].numel() > 1:
            latest["map"] = output

    hooks = [module.register_forward_hook(note) for module in model.modules()]
    try:
        Adapter(model)(images)
    finally:
        for hook in hooks:
            hook.remove()
    if not latest:
        raise InputError("The model has no convolutional feature map. Use denoiser(guidance='logit').")
    return latest["map"]


@register("recipe")
def standard(width: Width = 48, depth: Depth = 1) -> Recipe:
    """Cross-entropy on clean images."""
    return Classification(width, depth)


@register("recipe")
def gaussian(sigma: Positive = 0.25, width: Width = 48, depth: Depth = 1) -> Recipe:
    """Cross-entropy on images with Gaussian noise, for `smoothing` and `certify` (Cohen et al., 2019)."""
    return Classification(width, depth, sigma=sigma)


@register("recipe")
def mixup(alpha: Positive = 1.0, width: Width = 48, depth: Depth = 1) -> Recipe:
    """Cross-entropy on blends of two images and their labels (Zhang et al., 2018)."""
    return Classification(width, depth, alpha=alpha)


@register("recipe")
def adversarial(width: Width = 48, depth: Depth = 1, alpha: Positive | None = None) -> Recipe:
    """Cross-entropy on attacked images (Madry et al., 2018), which with `alpha` are mixed up."""
    return Classification(width, depth, clean=False, attacks=True, alpha=alpha)


@register("recipe")
def trades(beta: Positive = 6.0, width: Width = 48, depth: Depth = 1) -> Recipe:
    """Cross-entropy on clean images, plus beta times the divergence under attack (Zhang et al., 2019)."""
    return Trades(width, depth, beta=beta)


@register("recipe")
def interpolated(alpha: Positive = 1.0, width: Width = 48, depth: Depth = 1) -> Recipe:
    """Mixup on the clean batch and on the attacked batch, weighted equally (Lamb et al., 2019)."""
    return Classification(width, depth, attacks=True, alpha=alpha)


@register("recipe")
def pixelcnn(width: Width = 64, depth: Depth = 4, components: Width = 5) -> Recipe:
    """The density model of PixelDefend. It needs no labels."""
    return Density(width, depth, components)


@register("recipe")
def denoiser(guidance: Literal["pixel", "feature", "logit"] = "logit", width: Width = 16) -> Recipe:
    """The guided denoiser (Liao et al., 2018), for the classifier given as the model. The paper's width is 64."""
    return Denoising(guidance, width)
