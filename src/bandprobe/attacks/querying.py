"""`auto` for an attacker who can only ask the model, and a limited number of times."""

from dataclasses import dataclass

from bandprobe.attacks.label_search import LabelSearch, nearest
from bandprobe.attacks.problem import Attack, Oracle, Outcome, Problem
from bandprobe.attacks.score_search import ScoreSearch
from bandprobe.core.findings import Finding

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
        found = (LabelSearch if self.labels_only else ScoreSearch)(self.queries, self.source).search(problem)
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
        return Outcome(found.point, claimed=won, budgets=found.radius, findings=[] if won.all() else [NO_START])
