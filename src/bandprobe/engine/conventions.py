"""Whether a model does clearly better with another normalisation or channel order than it was given."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.statistics import wilson_interval
from bandprobe.defenses.contract import Pipeline
from bandprobe.engine.sample import Predict, Sample, predictor
from bandprobe.models.classifier import Classifier, Model, ModelInfo, info_of
from bandprobe.views.tested import TestedModel

CLEAR, LIKELY = 3.0, 1.5  # standard deviations by which wins exceed losses
LEAST_GAIN = 0.03
FIRST_TRY, SECOND_LOOK = 12, 5  # wrong images that each convention gets to try, and how many times the sample may grow

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std, red first
_RAW: Statistics = (0.0,), (1.0,)
_CAFFE: Statistics = (0.485, 0.4579, 0.4076), (1 / 255,)
_IMAGENET: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MNIST: Statistics = (0.1307,), (0.3081,)
_SYMMETRIC: Statistics = (0.5,), (0.5,)
_BYTES: Statistics = (0.0,), (1 / 255,)
_CIFAR: Statistics = (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)
_CENTRED: Statistics = (0.5,), (1.0,)


@dataclass(frozen=True)
class Convention:
    statistics: Statistics | None  # None keeps the model's own
    bgr: bool

    def in_order(self) -> Statistics:
        """As the network takes them."""
        assert self.statistics is not None
        mean, std = self.statistics
        return (mean[::-1], std[::-1]) if self.bgr else (mean, std)

    def is_usual(self, channels: int) -> bool:
        """Each of the others is rare, or so near a usual one that this would gain as well."""
        usual = (None, _RAW, _SYMMETRIC, _IMAGENET if channels == 3 else _MNIST, _CAFFE if self.bgr else _BYTES)
        return self.statistics in usual


def far_better(other: Tensor, right: Tensor, least_gain: float = 0.2, deviations: float = CLEAR) -> bool:
    """McNemar's test: the alternative must win on many more images than luck explains."""
    won, lost = int((other & ~right).sum()), int((right & ~other).sum())
    return won - lost >= max(least_gain * len(right), deviations * math.sqrt(won + lost), 1)


def better_convention(
    model: TestedModel, sample: Sample, labels: Tensor, right: Tensor, reject: int | None
) -> tuple[int, str] | None:
    """If a convention is clearly better: how many of the sample it gets right, and the evidence with the remedy."""
    network, can_grow = model.pipeline.model.model, len(sample) != sample.data.count
    if not far_better(torch.ones_like(right), right, LEAST_GAIN, LIKELY if can_grow else CLEAR):
        return None  # too few are wrong for any to win
    if model.random and right.float().mean() >= 0.5:
        return None  # any gain drowns the model's own noise, and so looks like a better convention
    channels = _channels(network, model.probe.shape[1])
    conventions, tried = _candidates(network, channels), dict[Convention, Tensor | None]()

    def predict(convention: Convention) -> Predict:
        adapter = model.pipeline.model.around(_with(network, convention))
        return predictor(replace(model, pipeline=Pipeline(adapter)), reject)

    def best_of(some: list[Convention]) -> tuple[Convention, Tensor] | None:
        tried.update({each: _raced(predict(each), sample, labels, right) for each in some if each not in tried})
        finished = [(each, other) for each, other in tried.items() if other is not None]
        likely = [pair for pair in finished if far_better(pair[1], right, LEAST_GAIN, LIKELY)]
        return max(likely, key=lambda pair: int(pair[1].sum()), default=None)

    suspect = right.float().mean() < 0.5 or best_of([each for each in conventions if each.is_usual(channels)])
    if not (best := suspect and best_of(conventions)):
        return None
    convention, other = best
    count = int(other.sum())
    if far_better(other, right, LEAST_GAIN):
        return count, _advice(network, convention, f"{other.float().mean():.0%}")
    if not can_grow:
        return None
    larger = Sample(sample.data, SECOND_LOOK)
    wanted = larger.labels()
    assert wanted is not None
    other, right = (larger.predictions(each) == wanted for each in (predict(convention), predictor(model, reject)))
    figures = f"{other.float().mean():.0%} against {right.float().mean():.0%} on {len(larger)} images"
    return (count, _advice(network, convention, figures)) if far_better(other, right, LEAST_GAIN) else None


def _raced(predict: Predict, sample: Sample, labels: Tensor, right: Tensor) -> Tensor | None:
    """Which images a convention gets right, or None as soon as it is plain that it cannot gain."""
    order = torch.randperm(len(right), generator=torch.Generator().manual_seed(0))
    groups, other = (order[~right[order]], order[right[order]]), right.clone()
    done, size = [0, 0], FIRST_TRY

    def changed(kind: int) -> tuple[float, float]:
        """Bounds on how many images of this group it changes in all."""
        rows, count = groups[kind][: done[kind]], len(groups[kind])
        seen = int((other[rows] != right[rows]).sum())
        low, high = wilson_interval(seen / len(rows), len(rows)) if len(rows) else (0.0, 1.0)
        return seen + low * (count - len(rows)), seen + high * (count - len(rows))

    while sum(done) < len(right):
        for kind, group in enumerate(groups):  # it can only win on the images that are wrong now, so they go first
            if len(rows := group[done[kind] : size]):
                try:
                    other[rows] = sample.predictions(predict, rows) == labels[rows]
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    return None  # the model refuses such input, so it is not waiting for it
                done[kind] += len(rows)
            if not other[groups[0]].any() or changed(0)[1] - changed(1)[0] < LEAST_GAIN * len(right):
                return None
        size *= 2
    return other


def _channels(network: Model, given: int) -> int:
    """That reach the network: a grey image becomes a colour one if the model says so, or has three means."""
    return max(given, len(network.mean), network.info.channels or 0) if isinstance(network, Classifier) else given


def _candidates(network: Model, channels: int) -> list[Convention]:
    info, given = info_of(network), network if isinstance(network, Classifier) else None
    wraps_another = isinstance(getattr(given.network if given else network, "info", None), ModelInfo)
    orders = (info.bgr, not info.bgr) if channels >= 3 and not wraps_another else (info.bgr,)
    swaps = [Convention(None, bgr) for bgr in orders[1:]]
    # A library's own weights come with their normalisation.
    if given and given.architecture["kind"] != "own" and not info.options.keys() & {"weights", "mean", "std"}:
        return swaps
    known = (_RAW,) * bool(given and given.normalises()) + (
        _IMAGENET,
        _CIFAR,
        _SYMMETRIC,
        _MNIST,
        _CENTRED,
        _BYTES,
        _CAFFE,
    )
    others = [Convention(each, bgr) for bgr in orders for each in known if len(each[0]) in (1, channels)]
    own = _own_statistics(network)
    return swaps + [each for each in others if not all(map(_same, each.in_order(), own))]


def _own_statistics(network: Model) -> Statistics:
    if not isinstance(network, Classifier):
        return _RAW
    return tuple(network.mean.flatten().tolist()), tuple(network.std.flatten().tolist())


def _same(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return torch.allclose(torch.tensor(first), torch.tensor(second), rtol=1e-3)


def _with(network: Model, convention: Convention) -> Classifier:
    """The model that following the advice would give."""
    statistics = convention.in_order() if convention.statistics else _own_statistics(network)
    inner = network.network if isinstance(network, Classifier) else network
    return Classifier(inner, replace(info_of(network), bgr=convention.bgr), *statistics)


def _advice(network: Model, convention: Convention, figures: str) -> str:
    expected, flags = [], []
    if convention.bgr != info_of(network).bgr:
        expected.append(f"its channels in {'BGR' if convention.bgr else 'RGB'} order")
        flags.append("--bgr" if convention.bgr else "--no-bgr")
    if convention.statistics:
        normalises = isinstance(network, Classifier) and network.normalises()
        expected.append("another normalisation" if normalises else "normalised input")
        numbers = (",".join(f"{value:.4g}" for value in values) for values in convention.in_order())
        flags.append("--mean {} --std {}".format(*numbers))
    return (
        f"The model seems to expect {' and '.join(expected)}: {' '.join(flags)} gives {figures}. "
        "Give that as options, or by the same names to bandprobe.load_model."
    )
