"""A run that makes adversarial images and gives no verdict."""

from collections.abc import Sequence

from torch import Tensor

from bandprobe.attacks.problem import Problem
from bandprobe.core.progress import log
from bandprobe.data.sources import Batch
from bandprobe.engine.run import Run
from bandprobe.engine.spec import ModelSpec


class Crafter:
    """Attacks the run's model and `others` as one ensemble, behind the run's defences, and those behind `codec`."""

    def __init__(self, run: Run, others: Sequence[ModelSpec], codec: tuple[str, ...] = ()) -> None:
        run.tested_sources(others)
        self.run, self.specs, defenses = run, (run.spec.model, *others), run.spec.defenses
        self.models = [run.session.tested(each, run.images, defenses) for each in self.specs]
        sources = [run.session.tested(each, run.images, (*codec, *defenses)) for each in self.specs]
        (self.attacker,) = run.blind(run.attacks, sources)

    def problem(self, batch: Batch) -> Problem:
        run = self.run
        images, draws = batch.images.to(run.device), run.draws(batch.ids)
        if batch.labels is None:
            labels = self.attacker.oracle.logits(images, draws).argmax(1)
        else:
            labels = batch.labels.to(run.device) + run.decisions.label_shift
        return run.problem(run.threat, images, run.targets.criterion(batch, labels, draws), batch.ids)

    def images(self, problem: Problem) -> Tensor:
        crafted = self.attacker.craft(problem)
        for finding in crafted.findings:
            log.warning("%s", finding)
        return crafted.images
