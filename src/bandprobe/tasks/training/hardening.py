"""What a training did for a user's model: before against after, on images that it did not train on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.fingerprints import row_digests
from bandprobe.core.randomness import kept_random_state, seed_globals
from bandprobe.core.rows import fitting
from bandprobe.data.sources import IndexedData
from bandprobe.models.classifier import Classifier
from bandprobe.results.comparison import Comparison
from bandprobe.tasks.compare import comparison_of
from bandprobe.tasks.corruptions import corruptions
from bandprobe.tasks.evaluate import evaluate
from bandprobe.threat.threat import Threat

# By default. More held-out images sharpen the test, and are lost to the training; 1,000 pin a rate down to 3 points.
HOLDOUT, MOST_HELD_OUT = 0.2, 1000
COLLAPSED = 0.95  # the share of images that get one answer
SEEN_BEFORE = Finding(
    "held_out",
    "The images were held out of this training. If the model was trained on them earlier, both figures flatter it: "
    "give images that it has never seen with --test.",
)


def default_holdout(count: int) -> float:
    return min(HOLDOUT, MOST_HELD_OUT / count)


def split(data: IndexedData, share: float, seed: int) -> tuple[IndexedData, IndexedData | None]:
    """The images to train on, and that share of each class to hold out. Copies of an image stay together."""
    with kept_random_state():
        seed_globals(0)  # a Dataset may transform at random
        batches = data.batches(fitting(2**24, data.peek(1).images.numel(), 1024))
        digests = torch.cat([row_digests(batch.images) for batch in batches]).numpy()
    labels = data.all_labels()
    assert labels is not None
    distinct = np.random.default_rng(seed).permutation(np.unique(digests, return_index=True)[1])
    distinct = distinct[(classes := labels.cpu().numpy())[distinct].argsort(kind="stable")]
    due = np.diff(np.floor(np.arange(len(distinct) + 1) * share + 1e-9)) > 0
    due[np.unique(classes[distinct], return_index=True)[1]] = False  # every class keeps an image to train on
    held = np.isin(digests, digests[distinct[due]])
    return data.subset(np.flatnonzero(~held)), data.subset(np.flatnonzero(held)) if held.any() else None


def check_holdout(share: object, test: object) -> None:
    if share is not None and (isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1):
        raise InputError(f"holdout is {share!r}. Give a share from 0 to below 1, such as 0.2.")
    if share and test is not None:
        raise InputError("Both test data and a share to hold out are given. Leave out one.")


def before_and_after(
    models: tuple[Classifier, Classifier], data: IndexedData, threat: Threat | None, held_out: bool, **options: Any
) -> Comparison:
    """Under `auto`, as the attack that a model was trained against flatters it. With no threat, under corruptions."""
    measure: Callable[..., Any] = evaluate if threat else corruptions
    options |= {"threat": threat, "keep_images": False} if threat else {}
    before, after = (measure(model, data, checks=False, **options) for model in models)
    findings = [SEEN_BEFORE] * held_out
    if _commonest(after.columns["clean_prediction"]) >= COLLAPSED > _commonest(after.columns["label"]):
        text = (
            "The trained model gives nearly every image the same answer, which no attack can change. "
            "Train with a smaller --eps, or on more images."
        )
        findings.append(Finding("collapsed", text, inconclusive=True))
    return comparison_of([before, after], ["before training", "after training"], findings=findings)


def _commonest(classes: np.ndarray) -> float:
    return float(np.unique(classes, return_counts=True)[1].max() / len(classes))
