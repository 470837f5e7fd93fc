"""What one recorded pass on two images shows about a model."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.defenses.contract import Pipeline
from bandprobe.views import rules
from bandprobe.views.inner_logits import logit_sets
from bandprobe.views.replay import Replay, Style
from bandprobe.views.resemblance import LEFT_OVER, LEFT_OVER_IF_SAME, is_pointwise, likeness
from bandprobe.views.submodules import watching_submodules
from bandprobe.views.tape import Tape, Value

COSTLY = 5  # a pass that does this many times the work of a classifier inside it is too dear to search on


@dataclass
class Survey:
    steps: list[str] = field(default_factory=list)  # the kinds of step that have no useful gradient
    like: str | None = None  # the spec of a known step that acts much like its opaque one
    guessed: bool = True  # part of the pass is out of sight, and like nothing known
    purifies: bool = False  # it makes other versions of the image, and not just value by value
    logit_sets: int = 0  # inside it, if the output is more than such a set
    votes: bool = False  # there are several of those for each image
    ranks_later: bool = False  # a prediction is read from scores that were made from them
    overruled: bool = False  # scores from out of sight join them, and may be what decides
    classifiers: dict[str, nn.Module] = field(default_factory=dict)
    costly: bool = False
    bytes_per_image: int = 0


def surveyed(pipeline: Pipeline, images: Tensor, draws: Draws) -> Survey:
    seed_globals(0, [images.device])
    tape, classes = Tape(images, find_iterates=True), pipeline.model.classes or 0
    try:
        with watching_submodules(pipeline.model.model, images, classes) as classifiers:
            _, output = tape.run(lambda x: pipeline(x, draws))
    except InputError:
        raise
    except Exception:  # the pass is known to work, so it holds something that cannot be recorded
        return Survey()
    firsts, later = logit_sets(tape, classes)
    values = [value for step in tape.steps for value in step.outputs if value]
    versions = [value.real.tensor for value in values if value.real and value.near_input]
    opaque = [each.real.tensor for each in values if each.real and each.step.name == "opaque" and len(each.shape) == 4]
    # The identity suits a step that treats each value alone.
    opaque = [each for each in opaque if each.shape != images.shape or not is_pointwise(images, each)]
    like, left_over = likeness(images, opaque[0]) if [each.shape for each in opaque] == [images.shape] else (None, 1.0)
    return Survey(
        steps=_hard_steps(tape, [*filter(None, [output]), *firsts]),
        like=like if left_over < LEFT_OVER else None,
        guessed=(bool(opaque) and left_over >= LEFT_OVER_IF_SAME) or not (output or firsts),
        purifies=not all(is_pointwise(images, each) for each in versions),
        logit_sets=len(firsts) if firsts != [_origin(output)] else 0,
        votes=len(firsts) > 1 or any(each.shape[:-1].numel() > len(images) for each in firsts if len(each.shape) < 4),
        ranks_later=bool(later),
        overruled=bool(firsts) and (tape.reorders or _takes_in_scores(tape, firsts[0], classes)),
        classifiers=classifiers,
        costly=any(tape.bytes >= COSTLY * _work(each, images) for each in classifiers.values()),
        bytes_per_image=tape.bytes // len(images),
    )


def _takes_in_scores(tape: Tape, logits: Value, classes: int) -> bool:
    """Whether a step after these logits reads a score for each image and class that was not computed on the tape."""
    later = tape.steps[tape.steps.index(logits.step) + 1 :]
    read = (each for step in later for each in step.constants() if not isinstance(each, nn.Parameter))
    return any(each.shape == (len(tape.images), classes) and bool((each != each[:, :1]).any()) for each in read)


def _hard_steps(tape: Tape, wanted: list[Value]) -> list[str]:
    """Those that a soft replay finds on its way to the wanted values."""
    replay = Replay(tape, Style(width=0.5))
    if wanted and any(map(rules.may_be_hard, tape.steps)):
        try:
            replay(tape.images, wanted)
        except Exception:  # then the views that replay it fail too, and are dropped
            return []
    return sorted(+replay.softened)


def _work(module: nn.Module, images: Tensor) -> float:
    try:
        (tape := Tape(images, find_iterates=False)).run(module)
    except Exception:  # it does not take the raw images, so its view is dropped
        return float("inf")
    return tape.bytes


def _origin(value: Value | None) -> Value | None:
    """The value that this one is a mere reshaping or cast of."""
    while value and value.step.name in rules.MOVES | rules.CASTS and (inputs := value.step.inputs()):
        value = inputs[0]
    return value
