"""Why a model fails on a batch of images: its own error, and a change that was tried and worked."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bandprobe.core.errors import InputError, located
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Classifier, Model, info_of, resized

_SIDES = (224, 32, 28, 64, 96, 128, 256, 299, 384)
_BATCHES = (4, 8, 16, 32, 64)
_WRAP = "give a function that calls it on"
# What a network may want in place of an NCHW tensor, with the remedy in words.
_FORMS: dict[str, Callable[[Tensor], object]] = {
    "": lambda x: x,
    f"it takes channels last (NHWC), so {_WRAP} x.permute(0, 2, 3, 1)": lambda x: x.permute(0, 2, 3, 1),
    f"it takes flat vectors, so {_WRAP} x.flatten(1)": lambda x: x.flatten(1),
    f"it takes float64, so {_WRAP} x.double()": lambda x: x.double(),
    f"it takes an array, so {_WRAP} x.detach().cpu().numpy()": lambda x: x.detach().cpu().numpy(),
    f"it takes an array with channels last (NHWC), so {_WRAP} x.permute(0, 2, 3, 1).detach().cpu().numpy()": (
        lambda x: x.permute(0, 2, 3, 1).detach().cpu().numpy()
    ),
}


def call_failure(model: Model, images: Tensor, error: Exception, role: str = "model") -> InputError:
    """The error to raise when `model` raised `error` on `images`."""
    info, channels = info_of(model), images.shape[1]
    if isinstance(model, Classifier) and len(model.mean) not in (1, channels, info.channels):
        return InputError(f"mean and std have {len(model.mean)} values, and the images {channels} channels. Fix them.")
    remedy = next((words for words, trial, batch in _trials(model, images, role) if _works(trial, batch)), None)
    advice = (
        f"It ran after this change: {remedy}."
        if remedy
        else "No usual size, layout or batch size made it run. Check it on a batch of images from [0, 1] on its own."
    )
    return InputError(
        f"The {role} {info.name} fails on images of shape {tuple(images.shape[1:])} ({located(error)}). {advice}"
    )


def _trials(model: Model, images: Tensor, role: str) -> Iterator[tuple[str, Model, Tensor]]:
    """Changes to the model and the images, the fewest first."""
    counts = {"": len(images)} | ({"it takes one image at a time, so use --batch-size 1": 1} if len(images) > 1 else {})
    colours = {"": images.shape[1]} | {
        f"it takes {count} channel{'s' * (count > 1)}, so give it {name} images": count
        for count, name in ((1, "grey"), (3, "colour"))
        if count != images.shape[1]
    }
    # The images are the size that the target needs, so a source must resize them itself.
    resize = "use --size {0} (size={0} in load_data)" if role == "model" else "load it with load_model(model, size={0})"
    sides = {"": 0} | {resize.format(side): side for side in _SIDES}
    changes = sorted(itertools.product(sides, colours, _FORMS, counts), key=lambda words: sum(map(bool, words)))
    for words in (each for each in changes if 1 <= sum(map(bool, each)) <= 2):
        batch = images[: counts[words[3]]]
        batch = batch.mean(1, keepdim=True).repeat(1, colours[words[1]], 1, 1) if words[1] else batch
        batch = resized(batch, (sides[words[0]],) * 2) if words[0] else batch
        yield "; ".join(filter(None, words)), _in_form(model, _FORMS[words[2]]) if words[2] else model, batch
    for count in _BATCHES if images[0].numel() <= 3 * 384**2 else ():
        exactly = f"it takes exactly {count} images at a time, so export it with a batch size that may vary"
        yield exactly, model, images[:1].repeat(count, 1, 1, 1)


def _in_form(model: Model, form: Callable[[Tensor], object]) -> Model:
    """The model with `form` applied just before its network, as the remedy would have it."""
    if not isinstance(model, Classifier):
        return lambda x: model(form(x))
    return Classifier(lambda x: model.network(form(x)), model.info, *model.statistics()).to(model.mean)


def _works(model: Model, images: Tensor) -> bool:
    try:
        with torch.no_grad():
            Adapter(model).scores(images)
    except Exception:
        return False
    return True
