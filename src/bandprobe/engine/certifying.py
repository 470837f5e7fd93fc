"""One shard of a certification: count votes until each radius is decided, and then attack what was not proven."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.criterion import pick
from bandprobe.attacks.problem import Oracle
from bandprobe.core.devices import commonest
from bandprobe.core.errors import InputError
from bandprobe.core.fingerprints import row_digests
from bandprobe.core.randomness import Draws, seed_globals
from bandprobe.core.rows import slices
from bandprobe.core.sequential import SequentialTest
from bandprobe.data.sources import Batch
from bandprobe.defenses.smoothing import Smoothing
from bandprobe.engine.evaluation import Evaluation
from bandprobe.engine.identity import Keys
from bandprobe.engine.run import Run
from bandprobe.engine.shard import Shard
from bandprobe.models.adapter import predictions
from bandprobe.threat.region import Region
from bandprobe.views.randomness import differ

JUDGING_VOTES = 1600  # on an attacked image, at most. More would show narrower losses too


@dataclass(frozen=True)
class Certification:
    """What a run is to prove. Its first defence is the smoothing, and its threats' budgets are the radii."""

    test: SequentialTest
    attacks: bool


class Ballot:
    """The votes of the user's own pipeline under noise. Every vote has a number, and a draw of its own."""

    def __init__(self, run: Run) -> None:
        smoothing, *behind = run.model.pipeline.defenses
        assert isinstance(smoothing, Smoothing)
        self.smoothing, self.inner = smoothing, replace(run.model.pipeline, defenses=tuple(behind))
        model, probe = run.model, run.model.probe[:2]
        self.limit, self.outputs = model.limit, model.scores(probe).shape[1]
        # Randomness that is not keyed by the row may be shared by a batch, whose votes then are not independent.
        self.independent = not differ(model.scores(probe, 1), model.scores(probe, 2))
        beside_black, beside_white = (
            self._first_logits(torch.cat([probe[:1], torch.full_like(probe[:1], level)])) for level in (0.0, 1.0)
        )
        if model.repeatable and differ(beside_black, beside_white, 1e-3):
            raise InputError(
                "An image's scores depend on the others in its batch, so its votes would prove nothing. Put the model "
                "in eval mode, or certify and deploy it with a batch size of 1."
            )

    def _first_logits(self, images: Tensor) -> Tensor:
        seed_globals(0, [images.device])
        draws = Draws.of(0, torch.arange(len(images), device=images.device))
        return Oracle(functools.partial(self.smoothing.noisy_logits, self.inner), self.limit).logits(images, draws)[:1]

    def outvoted(self, images: Tensor, labels: Tensor, draws: Draws, alpha: float) -> Tensor:
        """On which images another class is shown to beat the label. A tie by chance is no break."""
        test, cast = SequentialTest(alpha, JUDGING_VOTES), 0
        votes = torch.zeros(len(images), self.outputs + 1, dtype=torch.long, device=images.device)
        lost, rows = np.zeros(len(images), dtype=bool), torch.arange(len(images), device=images.device)
        for look in test.looks:
            votes[rows] += self.votes(images[rows], draws[rows], cast, look)
            own = pick(votes[rows], labels[rows]).cpu().numpy()
            rival, cast = votes[rows].scatter(1, labels[rows, None], 0).amax(1).cpu().numpy(), look
            lost[rows.cpu().numpy()] = beaten = test.outnumbers(rival, own, look)
            if not len(rows := rows[torch.from_numpy(~beaten & ~test.outnumbers(own, rival, look)).to(rows.device)]):
                break
        return torch.from_numpy(lost).to(images.device)

    def votes(self, images: Tensor, draws: Draws, first: int, stop: int) -> Tensor:
        """Of the votes from `first` to `stop`, as (images, outputs + 1). The last column counts NaN."""
        totals = torch.zeros(len(images), self.outputs + 1, dtype=torch.long, device=images.device)
        for group in slices(stop - first, 16 * self.limit.size if self.independent else 1):
            numbers = torch.arange(first + group.start, first + group.stop, device=images.device)
            for some in slices(len(images), max(1, 16 * self.limit.size // len(numbers))):
                rows = torch.arange(some.start, some.stop, device=images.device).repeat(len(numbers))
                own = draws[rows].split(numbers.repeat_interleave(some.stop - some.start))
                seed_globals(own.global_seed(), [images.device])
                answers = self._answers(images, rows, own) % (self.outputs + 1)
                totals.index_put_((rows, answers), torch.ones_like(rows), accumulate=True)
        return totals

    def _answers(self, images: Tensor, rows: Tensor, draws: Draws) -> Tensor:
        def work(part: slice) -> Tensor:
            return predictions(self.smoothing.noisy_logits(self.inner, images[rows[part]], draws[part]))

        with torch.no_grad():
            return torch.cat(self.limit.map(work, len(rows)))


def certification_shard(run: Run, keys: Keys, batch: Batch) -> Shard:
    plan: Certification = run.spec.certification
    start, ballot = Evaluation(run, keys, batch), run.session.once(("ballot", run), lambda: Ballot(run))
    # Without labels, the class to prove is chosen on other draws than those that prove it.
    labels = start.criterion.labels if batch.labels is not None else commonest(start.answers).clamp_min(0)
    radii = [each.eps or 0.0 for each in run.spec.threats]
    shares = np.array([(1 + math.erf(radius / ballot.smoothing.sigma / math.sqrt(2))) / 2 for radius in radii])

    votes = torch.zeros(len(labels), ballot.outputs + 1, dtype=torch.long, device=run.device)
    lower, rows, cast = np.zeros(len(labels)), torch.arange(len(labels), device=run.device), 0
    for look in plan.test.looks:
        votes[rows] += ballot.votes(start.clean[rows], start.draws[rows].fork("proof"), cast, look)
        hits, places, cast = votes[rows, labels[rows]].cpu().numpy(), rows.cpu().numpy(), look
        lower[places] = np.maximum(lower[places], plan.test.lower_bound(hits, look))
        hopeful = (lower[places, None] <= shares) & (plan.test.best_hope(hits, look)[:, None] > shares)
        if not len(rows := rows[torch.from_numpy(hopeful.any(1)).to(rows.device)]):
            break
    proven = torch.from_numpy(lower[:, None] > shares).to(run.device)
    prediction = torch.where(proven[:, 0], labels, votes.argmax(1))
    columns = {
        "id": batch.ids, "label": labels, "digest": row_digests(start.clean), "clean_prediction": prediction,
        "clean": (prediction == labels).float(), "votes": votes.sum(1), "share": torch.from_numpy(lower),
        "proven": proven, "robust": proven[:, -1].float(), "unreadable": votes[:, -1] > 0,
        "bare": run.model.network().scores(start.clean).argmax(1) == labels,
        "radius": (proven * torch.tensor(radii, device=run.device)).amax(1),
    }  # fmt: skip
    shard = Shard({}, batch.labels is not None, list(run.findings))
    shard.stages["votes"] = int(votes.sum())
    if plan.attacks:
        before = run.session.passes.total()
        columns["unbroken"] = _unbroken(start, ballot, labels, prediction == labels, proven)
        shard.stages["attack"] = run.session.passes.total() - before
    shard.columns = {name: each.cpu().numpy() for name, each in columns.items()}
    shard.columns["name"] = np.array(batch.names, dtype=str)
    return shard


def _unbroken(start: Evaluation, ballot: Ballot, labels: Tensor, right: Tensor, proven: Tensor) -> Tensor:
    """As (images, radii). From the smallest radius up, since what is broken there is broken at every larger one."""
    run, standing, columns = start.run, right.clone(), []
    alpha, wrong = run.spec.certification.test.alpha, (~right).nonzero()[:, 0]
    standing[wrong] = ~ballot.outvoted(start.clean[wrong], labels[wrong], start.draws[wrong].fork("judge"), alpha)
    whole = run.judge.watching(replace(start.problem, criterion=replace(start.criterion, labels=labels)))
    for place, threat in enumerate(run.spec.threats):
        for number, attacker in enumerate(run.attackers):
            if threat.eps and len(rows := (standing & ~proven[:, place]).nonzero()[:, 0]):
                problem = replace(whole, region=Region(threat, start.clean))[rows].fork(place, number)
                images = attacker.craft(problem).images
                standing[rows] = ~ballot.outvoted(images, labels[rows], problem.draws.fork("judge"), alpha)
        columns.append(standing.clone())
    return torch.stack(columns, 1)
