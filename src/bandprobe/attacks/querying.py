"""`auto` for an attacker who can only ask the model, and a limited number of times."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks.label_search import LabelSearch, nearest
from bandprobe.attacks.priors import transferred
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.score_search import ScoreSearch
from bandprobe.core.findings import Finding
from bandprobe.core.rows import choose

FEWEST_DRAWS, MOST_DRAWS = 4, 32  # of each point in a run-off. More tell closer ones apart, and leave less to search.
SURE = 2.0  # standard errors by which a point must lead in a run-off

NO_START = Finding(
    "no_start",
    "For some images, no query got a winning answer at any distance, so the search by labels could not begin. More "
    "queries, a source, or images of the wanted classes among the data would settle it.",
    inconclusive=True,
)


@dataclass(frozen=True, repr=False)
class Querying(Attack):
    """Wins inside the budget, in as few queries as it can. `source` is a model to take gradients from."""

    queries: int
    labels_only: bool
    source: Oracle | None = None
    spec = "auto"
    needs_gradients = uses_gradients = False
    adaptive = True

    def run(self, problem: Problem) -> Outcome:
        if not problem.region.budgets().any():
            return Outcome(images=problem.region.clean)
        search = LabelSearch if self.labels_only else ScoreSearch
        if problem.oracle.random and self.source:  # luck can lead a search away from a good start
            first = transferred(replace(problem.fork("scores"), oracle=self.source))
            if (draws := min(MOST_DRAWS, self.queries // 6)) < FEWEST_DRAWS:
                return Outcome(first)
            found = search(self.queries - 2 * draws, self.source).search(problem, first)
            return Outcome(run_off(problem, first, found.point, draws))
        found = search(self.queries, self.source).search(problem)
        return Outcome(found.point, findings=[NO_START] * bool(self.labels_only and found.margin.isinf().any()))

    def for_distances(self) -> Attack:
        return Nearing(self.queries, self.source)


@dataclass(frozen=True, repr=False)
class Nearing(Attack):
    """Spends all its queries on coming near."""

    queries: int
    source: Oracle | None = None
    spec = "auto"
    needs_gradients = uses_gradients = False
    adaptive = own_budget = True

    def run(self, problem: Problem) -> Outcome:
        found = nearest(problem, self.queries, self.source)
        won = found.distance.isfinite()
        # A random model's wins are only likely, so a judge who differs has found no fault in the model.
        claimed = None if problem.oracle.random else won
        return Outcome(found.point, claimed=claimed, budgets=found.radius, findings=[] if won.all() else [NO_START])


def run_off(problem: Problem, holder: Tensor, challenger: Tensor, draws: int) -> Tensor:
    """Per row, the challenger if fresh draws show that it is better, and else the holder."""
    old, new = (
        torch.stack([problem.fork("run-off", side).margin(point, draw) for draw in range(draws)]).double()
        for side, point in enumerate((holder, challenger))
    )
    error = ((old.var(0) + new.var(0)) / draws).sqrt()
    better = (old.mean(0) - new.mean(0) > SURE * error) & ((new < 0).sum(0) >= (old < 0).sum(0))
    return choose(better, challenger, holder)
