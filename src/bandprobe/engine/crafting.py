"""A run that makes adversarial images and gives no verdict."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from bandprobe.attacks.problem import Problem
from bandprobe.core.fingerprints import row_digests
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
        images = batch.images.to(run.device)
        # By content too, so that a loop over batches does not start each of them alike.
        draws = run.draws(batch.ids ^ row_digests(images).to(batch.ids))
        if batch.labels is None:
            labels = self.attacker.oracle.logits(images, draws).argmax(1)
        else:
            labels = batch.labels.to(run.device) + run.decisions.label_shift
        criterion = run.targets.criterion(batch, labels, run.draws(batch.ids))
        return replace(run.problem(run.threat, images, criterion, batch.ids), draws=draws)

    def images(self, problem: Problem) -> Tensor:
        crafted = self.attacker.craft(problem)
        for finding in crafted.findings:
            log.warning("%s", finding)
        return crafted.images
