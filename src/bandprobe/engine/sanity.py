"""Stopping a run whose clean accuracy shows that model and data do not match, and saying why."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.findings import Finding
from bandprobe.core.statistics import wilson_interval
from bandprobe.data.datasets import DatasetData
from bandprobe.data.file_data import FileData
from bandprobe.data.matching import check_range, shift_remedy
from bandprobe.data.sources import Data
from bandprobe.engine.conventions import better_convention, far_better
from bandprobe.engine.sample import Sample, predictor
from bandprobe.engine.session import Matched
from bandprobe.models.classifier import Classifier, Model
from bandprobe.models.subsets import check_among
from bandprobe.views.tested import TestedModel

FEWEST = 16  # with fewer images, being always wrong is no evidence
OVERRIDE = "To go on regardless, pass --no-checks (checks=False in Python)."


FEWEST_FOR_SOURCE, SOURCE_IMAGES = 8, 32


@dataclass
class Checked:
    # The bare model's answer and its lead by image id, to spare the judge.
    predictions: dict[int, tuple[int, float]] = field(default_factory=dict)
    label_shift: int = 0
    findings: list[Finding] = field(default_factory=list)


def check_clean_accuracy(model: TestedModel, images: Matched, reject: int | None) -> Checked:
    data, classes, among, network = images.data, images.classes, images.info.among, model.pipeline.model.model

    if isinstance(data, FileData) and data.is_attacked():
        return Checked(
            findings=[
                Finding(
                    "attacked_images",
                    "These are saved adversarial images, so their clean accuracy is already under attack.",
                )
            ]
        )
    sample = Sample(data)
    if (labels := sample.labels()) is None:
        return Checked()
    check_range(labels, classes)
    predicted = sample.predictions(predictor(model, reject, leads := list[float]()))
    # A Dataset may transform at random, and then gives other images when it is read again.
    answers = zip(predicted.tolist(), leads, strict=True)
    known = {} if isinstance(data, DatasetData) else dict(zip(sample.ids.tolist(), answers, strict=True))
    checked = Checked(known if reject is None else {})
    if (predicted < 0).all():
        raise InputError("The model returns NaN on every clean image. Check its weights and its precision.")
    right = predicted == labels
    if classes == 1001 and far_better(predicted == labels + 1, right) and labels.max() < 1000:
        checked.label_shift = 1
        checked.findings.append(
            Finding(
                "labels_shifted", "The model has a background class 0 that the labels lack, so they were raised by 1."
            )
        )
        labels = labels + 1
    check_among(labels, among)
    if checked.label_shift:
        return checked

    accuracy, chance = float(right.float().mean()), 1 / (len(among) if among else classes)
    near_chance = (
        len(sample) >= FEWEST
        and accuracy <= chance + 0.1
        and wilson_interval(accuracy, len(sample))[1] < chance + (1 - chance) / 4
    )
    relabelled = [_shifted(data, classes, predicted, labels)]
    if near_chance or data.folder_classes:
        relabelled.append(_reordered(data, predicted, labels))
    explanations = [
        better_convention(model, sample, labels, right, reject),
        max(filter(None, relabelled), key=lambda each: each[0], default=None),
    ]
    # Swapped channels can look just like swapped classes, so all that explain equally much are named.
    most = max((count for count, _ in filter(None, explanations)), default=0)
    best = " Or else: ".join(text for count, text in filter(None, explanations) if count == most)
    cause = _missing_folders(data, classes, predicted) or best
    if cause or near_chance:
        guess = (
            cause or "Check the weights, the labels, the class order (--classes) and the normalisation (--mean, --std)."
        )
        verdict = ", which is near chance" if near_chance else ""
        raise InputError(f"Clean accuracy is {accuracy:.0%} on {len(sample)} images{verdict}. {guess} {OVERRIDE}")
    if accuracy < 0.5 and len(sample) > 2:
        checked.findings.append(
            Finding(
                "low_clean_accuracy",
                "Clean accuracy is low. If that is a surprise, check the labels, the class order and the "
                "normalisation: every other figure depends on them.",
            )
        )
    if _is_raw_zoo_network(network):
        checked.findings.append(
            Finding(
                "bare_zoo_network",
                "The model is a bare timm, torchvision or transformers network, and was given pixels in [0, 1]. "
                "If it expects normalised input, wrap it: bandprobe.load_model(model, mean=..., std=...).",
            )
        )
    return checked


def check_source(source: TestedModel, images: Matched, checked: Checked) -> list[Finding]:
    """A source with another class order or input range makes any model look robust."""
    if len(checked.predictions) < FEWEST_FOR_SOURCE:
        return []
    sample, chance = Sample(images.data), 1 / (len(images.info.among or ()) or images.classes)
    rows = torch.linspace(0, len(sample) - 1, min(len(sample), SOURCE_IMAGES)).long()
    wanted = torch.tensor([checked.predictions[id][0] for id in sample.ids[rows].tolist()])
    background = images.classes - (source.pipeline.model.classes or images.classes)
    answers = sample.predictions(predictor(source, None), rows) + (background if images.classes >= 1000 else 0)
    agreement = float((answers == wanted).float().mean())
    if agreement > chance + 0.15 or wilson_interval(agreement, len(rows))[1] > (1 + chance) / 2:
        return []
    text = (
        f"A source gives the model's answer on only {agreement:.0%} of {len(rows)} clean images, so its attacks say "
        "little. Check its weights, its class order and its normalisation."
    )
    return [Finding("unlike_source", text, inconclusive=True)]


def _shifted(data: Data, classes: int, predicted: Tensor, labels: Tensor) -> tuple[int, str] | None:
    for shift in (-1, 1):
        if far_better(right := predicted == labels + shift, predicted == labels, 0.4) and len(labels.unique()) > 2:
            return int(right.sum()), (
                f"The labels look off by one: {'adding' if shift > 0 else 'subtracting'} 1 gives "
                f"{right.float().mean():.0%}. {shift_remedy(data, labels, shift, classes)}"
            )
    return None


def _missing_folders(data: Data, classes: int, predicted: Tensor) -> str | None:
    """One absent class shifts the labels of all that follow it. A head that is merely too wide does no harm."""
    count = len(data.folder_classes or ())
    if "order" not in data.rule or not count or predicted.max() < count:
        return None
    return (
        f"The data names {count} classes and the model uses more of its {classes}, so alphabetical order cannot "
        "say which they are. Give all the names in the model's order with --classes."
    )


def _reordered(data: Data, predicted: Tensor, labels: Tensor) -> tuple[int, str] | None:
    """Whether another one-to-one assignment of the labels to classes scores far better."""
    used = labels.unique()
    columns = torch.cat([used, predicted[predicted >= 0]]).unique()
    if data.folder_classes and "order" not in data.rule:
        # Folders that were matched by name or number can only have been mixed up among themselves.
        own = torch.tensor(sorted(data.folder_classes.values()))
        columns = columns[torch.isin(columns, own)] if (predicted == labels).float().mean() > 0.1 else columns
    hits = ((labels[:, None] == used).T.double() @ (predicted[:, None] == columns).double()).numpy()
    own_hits = hits[np.arange(len(used)), torch.searchsorted(columns, used)]
    sizes = (labels[:, None] == used).sum(0).numpy()
    # A class with one or two images would match anything.
    convincing = (hits >= 3) & (hits >= 0.6 * sizes[:, None]) & (hits > 3 * own_hits[:, None])
    if not convincing.any():
        return None
    from scipy.optimize import linear_sum_assignment

    stay = (used[:, None] == columns).numpy()
    rows, chosen = linear_sum_assignment(np.where(convincing | stay, hits + stay / 2, 0), maximize=True)
    moves = {int(used[row]): int(columns[to]) for row, to in zip(rows, chosen, strict=True) if convincing[row, to]}
    right = predicted == labels.clone().apply_(lambda label: moves.get(label, label))
    gain = int(right.sum() - (predicted == labels).sum())
    if gain < max(6, 0.05 * len(labels)) or right.float().mean() < 0.5:
        return None
    names = {index: f"folder {name!r}" for name, index in (data.folder_classes or {}).items()}
    examples = ", ".join(f"{names.get(old, f'label {old}')} as class {new}" for old, new in list(moves.items())[:4])
    return int(right.sum()), (
        f"The class order looks wrong: reading {examples}{', and so on' if len(moves) > 4 else ''} gives "
        f"{right.float().mean():.0%}. Fix the labels, or give the names in the model's order with --classes."
    )


def _is_raw_zoo_network(model: Model) -> bool:
    if isinstance(model, Classifier):
        if model.normalises() or model.architecture["kind"] != "own":
            return False
        model = model.network
    return type(model).__module__.startswith(("timm.models", "torchvision.models", "transformers.models"))
