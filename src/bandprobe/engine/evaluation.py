"""One shard of an evaluation: judge the clean images, attack them, and judge again."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.campaign import FEW_LEFT
from bandprobe.attacks.problem import Evidence, Probe, Problem
from bandprobe.core.devices import commonest
from bandprobe.core.findings import joined
from bandprobe.core.fingerprints import fingerprint, row_digests
from bandprobe.core.randomness import seed_globals
from bandprobe.data.sources import Batch
from bandprobe.engine.attacker import Attacker, Crafted
from bandprobe.engine.distances import distances, nearest_wins, on_grid
from bandprobe.engine.gallery import fragile_gallery
from bandprobe.engine.identity import Keys
from bandprobe.engine.judge import Judge, Verdicts, share, worse
from bandprobe.engine.run import Run
from bandprobe.engine.shard import Shard
from bandprobe.engine.spec import RANDOMNESS
from bandprobe.threat.region import Region
from bandprobe.threat.threat import Threat

MANY_BUDGETS = 6  # from so many, one search for distances takes fewer passes than one for each budget
RECHECKED = 64  # attacked images per shard on which a model is asked twice
OBLIVIOUS = "transfer from the bare model"


def evaluation_shard(run: Run, keys: Keys, batch: Batch, kept: Tensor | None) -> Shard:
    evaluation = Evaluation(run, keys, batch, kept)
    verdicts, curve = evaluation.attack()
    # Randomness may be rare, or show only near the boundary, which is where the attacked images lie.
    wary = run.model.draws_numbers or any(each.adaptive for each in run.attacks)
    wary = wary and not run.sources and run.spec.model.assumed(RANDOMNESS) is None
    if wary and run.judge.wavers(verdicts.images[evaluation.eligible][:RECHECKED]):
        evaluation = Evaluation(run.as_random(), keys, batch, kept)
        verdicts, curve = evaluation.attack()
    return evaluation.shard(verdicts, curve)


class Evaluation:
    """`kept` holds the adversarial images of a transfer run, if an earlier run made them."""

    def __init__(self, run: Run, keys: Keys, batch: Batch, kept: Tensor | None = None) -> None:
        self.run, self.keys, self.batch, self.kept, self.judge = run, keys, batch, kept, run.judge
        self.clean, self.draws = batch.images.to(run.device), run.draws(batch.ids)
        self.stages, self.findings = Counter[str](), [run.findings]
        self.evidence: Evidence = Counter()
        self.queries = Counter[int]()
        self.answers, self.leads = self._clean_answers()
        if batch.labels is not None:
            labels = batch.labels.to(run.device) + run.decisions.label_shift
        else:
            network = run.model.network()
            own = (
                Judge(network, network.judge_draws).answers(self.clean, self.draws)
                if run.model.pipeline.defenses
                else None
            )
            labels = commonest(self.answers if own is None else own).clamp_min(0)
        self.criterion = run.targets.criterion(batch, labels, self.draws)
        self.right = share(self.answers == labels) * (labels != (-1 if run.spec.reject is None else run.spec.reject))
        self.problem = run.problem(run.threat, self.clean, self.criterion, batch.ids)

    def attack(self) -> tuple[Verdicts, Tensor]:
        criterion, aims = self.criterion, self.criterion.aims
        self.eligible = self.right > 0 if aims is None else (self.right > 0) & (aims != criterion.labels)
        # An image that is rejected when clean is not correct, but the attacker may still get it accepted as another.
        attacked = self.eligible if aims is not None else ~criterion.erred(self.answers).all(0)
        self.baselines = self._baselines(attacked)
        if self.run.threat.eps is None:
            self.eligible &= self.right > 0.5
        return self._by_distance() if self._needs_distances() else self._curve(attacked)

    def _needs_distances(self) -> bool:
        """Distances answer every budget at once, which is cheaper than many runs where gradients are sound."""
        run, (first, *others) = self.run, self.run.attackers
        plain = first.white_box and first.attack.adaptive and first.oracle.exact and first.oracle.differentiable
        plain = plain and not (others or first.views or run.model.random or run.model.pipeline.defenses)
        plain = plain and not (run.threat.band or run.threat.constraint.sparse)
        plain = plain and not (self.criterion.targeted or self.criterion.reject is not None)
        return run.threat.eps is None or (plain and len(run.spec.threats) >= MANY_BUDGETS)

    def _by_distance(self) -> tuple[Verdicts, Tensor]:
        """As `_curve`. With no budget, the robust images are those that nothing fooled."""
        verdicts, rows = Verdicts.unattacked(self.clean, self.answers), self.eligible.nonzero()[:, 0]
        self.distance = torch.zeros_like(self.right).masked_fill(self.right > 0.5, torch.inf)
        limits = [torch.finfo().max if each.eps is None else each.eps * (1 + 1e-6) for each in self.run.spec.threats]
        if len(rows):
            problem, (first, *others) = self.problem[rows], self.run.attackers
            problem = replace(problem, at_clean=None if others else self._at_clean(first, problem))
            found = nearest_wins(self.judge, self.run.attackers, problem)
            self.distance[rows] = distances(problem, found).to(self.distance)
            verdicts.take(rows, found, self.distance[rows] <= limits[-1])
            self._account(found)
        return verdicts, torch.stack([(self.distance > limit).float() for limit in limits], 1)

    def _account(self, found: Verdicts, evidence: bool = True) -> None:
        for each in found.crafted:
            self.stages.update(each.cost)
            self.queries.update(each.queries)
            self.evidence.update(each.evidence if evidence else {})
            self.findings.append(each.findings)

    def shard(self, verdicts: Verdicts, curve: Tensor) -> Shard:
        run, criterion, aims, eligible = self.run, self.criterion, self.criterion.aims, self.eligible
        columns = {"id": self.batch.ids, "label": criterion.labels, "clean": self.right, "eligible": eligible}
        columns |= self.baselines | {"every_draw": (curve[:, -1] == 1).float(), "digest": row_digests(self.clean)}
        columns.update(
            clean_prediction=commonest(self.answers), prediction=commonest(verdicts.answers),
            robust=curve[:, -1], curve=curve, distance=run.threat.constraint.size(verdicts.images - self.clean),
            leak=self.problem.region.leak(verdicts.images), unreadable=(verdicts.answers < 0).any(0),
        )  # fmt: skip
        if run.threat.eps is None:
            columns["distance"] = self.distance
        if aims is not None:
            columns.update(target=aims, reached=share(verdicts.answers == aims) * eligible)
        for prefix, given in (("clean_", self.answers), ("", verdicts.answers)) if criterion.reject is not None else ():
            columns[f"{prefix}rejected"] = share(given.eq(criterion.reject or 0))
            columns[f"{prefix}accepted_wrong"] = share(criterion.erred(given))
        if run.spec.queries:
            columns["queries"] = torch.tensor([self.queries[id] for id in self.batch.ids.tolist()])
        if run.detector:
            key = run.model, run.detector, run.spec.seed, run.images, int(self.batch.ids[0]), len(self.batch)
            columns["clean_score"] = run.session.latest("scores", key, lambda: self._scores(self.clean))
            columns["score"] = self._scores(verdicts.images)
        rounded = None
        if run.spec.save_images:
            saved = self._on_grid(verdicts)
            rounded, columns["saved"] = saved.images, self._robust(saved.answers)
            if run.threat.eps is None:
                columns["saved_distance"] = distances(self.problem, saved) * (self.distance > 0)
            else:
                columns["outside_budget"] = self.problem.region.held(rounded, strictly=False)[1]

        arrays = {name: value.cpu().numpy() for name, value in columns.items()}
        arrays.update(name=np.array(self.batch.names, dtype=str), found_by=verdicts.found_by.astype(str))
        shard = Shard(
            arrays,
            self.batch.labels is not None,
            joined(self.findings),
            self.stages,
            evidence=self.evidence,
            rounded=rounded,
        )
        # With hardly any image left, the figure cannot be much too high. Nor does it rest on an attack beside auto.
        settled = curve.max(1).values.mean() <= FEW_LEFT and aims is None and run.threat.eps is not None
        beside_auto = {"outside_threat"} if any(each.adaptive for each in run.attacks) else set()
        shard.findings = [
            replace(each, inconclusive=False) if settled or each.code in beside_auto else each
            for each in shard.findings
        ]
        if not run.spec.in_grid:
            # With budgets, the images that fall at the smallest, and of those the ones that were least sure before.
            ranks = self.distance if run.threat.eps is None else curve.sum(1) + self.leads.atan() / 1000
            leaders, typical = (
                run.session.once(("fragile", run), list[float]),
                run.threat.eps is None and not shard.first,
            )
            shard.gallery = fragile_gallery(arrays, ranks.cpu().numpy(), self.clean, verdicts.images, leaders, typical)
        if run.spec.keep_images:
            images = self._shared_images(run.attackers[0]) if self._shares_images() else verdicts.images
            shard.adversarial = images.to(self.batch.images.device)
        return shard

    def _clean_answers(self) -> tuple[Tensor, Tensor]:
        run, ids = self.run, self.batch.ids.tolist()

        def answers() -> tuple[Tensor, Tensor]:
            if run.model.random or run.model.pipeline.defenses:
                return self.judge.answers_and_leads(self.clean, self.draws)
            classes, ahead = zip(*(run.checked.predictions.get(id, (-1, 0.0)) for id in ids), strict=True)
            known, leads = torch.tensor([classes], device=run.device), torch.tensor(ahead, device=run.device)
            if (unknown := known[0] < 0).any():
                known[:, unknown], leads[unknown] = self.judge.answers_and_leads(
                    self.clean[unknown], self.draws[unknown]
                )
            return known, leads

        key = self.judge, run.images, ids[0], len(ids), run.model.random and run.spec.seed
        return run.session.once(key, answers) if run.spec.in_grid else answers()

    def _robust(self, answers: Tensor) -> Tensor:
        """The share of draws that are no error. A rejection counts, but for no more than the image was right."""
        sound = share(~self.criterion.erred(answers))
        return sound * (self.right > 0) if self.criterion.reject is None else sound.minimum(self.right)

    def _curve(self, attacked: Tensor) -> tuple[Verdicts, Tensor]:
        """The verdicts at the largest eps, and the robust share as (images, eps)."""
        run, rows, curve = self.run, attacked.nonzero()[:, 0], list[Tensor]()
        verdicts = Verdicts.unattacked(self.clean, self.answers)
        # What withstands auto at one eps withstands a smaller one, and survivors are what costs, so go downwards.
        # Any other attack may fail at a larger eps where it won at a smaller one, so go upwards and keep the wins.
        downwards = any(each.adaptive for each in run.attacks) and not run.model.random and not self.criterion.targeted
        answers = self.answers.clone()
        for threat in run.spec.threats[::-1] if downwards else run.spec.threats:
            if len(rows):
                problem = replace(self.problem, region=Region(threat, self.clean))
                found = self._worst_case(problem if threat is run.threat else replace(problem, starts={}), rows)
                kept = worse(found.answers, answers[:, rows], self.criterion[rows]) | (downwards or not curve)
                answers[:, rows[kept]] = found.answers[:, kept]
                if threat is run.threat or not downwards:
                    verdicts.take(rows, found, kept)
                self._account(found, evidence=threat is run.threat)
                rows = rows[self.criterion[rows].won(found.answers).all(0) == downwards]
            curve.append(self._robust(answers))
        return verdicts, torch.stack(curve[::-1] if downwards else curve, 1)

    def _worst_case(self, whole: Problem, rows: Tensor) -> Verdicts:
        """Each attack in turn, on the images that the earlier ones left."""
        first, *others = self.run.attackers
        if self._shares_images():
            names = [first.attack.spec] * len(rows)
            crafted = Crafted(self._shared_images(first)[rows], None, rows < 0, names, {}, [])
            return self.judge.verdicts(crafted, self.draws[rows])
        problem = whole[rows]
        verdicts = self.judge.tried(first, replace(problem, at_clean=self._at_clean(first, problem)))
        for attacker in others:
            if len(left := (~problem.criterion.won(verdicts.answers).all(0)).nonzero()[:, 0]):
                found = self.judge.tried(attacker, problem[left])
                verdicts.take(left, found, ~worse(verdicts.answers[:, left], found.answers, problem.criterion[left]))
        if others and self.run.model.random:  # the draws that chose among the attacks would flatter the choice
            verdicts.answers = self.judge.answers(verdicts.images, problem.draws.fork("chosen"))
        return verdicts

    def _on_grid(self, verdicts: Verdicts) -> Verdicts:
        """The images as files can hold them. Where rounding loses a win, the attack searches on that grid."""
        threat, levels, norm = self.run.threat, self.run.data.levels, self.run.threat.constraint
        if threat.eps is None:
            return on_grid(self.judge, self.problem, verdicts, levels)
        images = self.problem.region.on_grid(verdicts.images, levels)
        saved = Verdicts(images, self.judge.answers(images, self.draws), verdicts.found_by.copy())
        lost = (~worse(saved.answers, verdicts.answers, self.criterion)).nonzero()[:, 0]
        if len(lost) and not self.run.sources and not self.run.spec.queries:
            # Where the grid leaves part of the budget out of reach, steps are sized for the rest.
            reach = norm.size(self.problem.region.on_grid(self.clean + threat.eps, levels) - self.clean).max()
            eps = torch.full_like(self.right, min(threat.eps, float(reach))) if norm.latent and reach > 0 else None
            found = self._worst_case(
                replace(self.problem, region=Region(threat, self.clean, eps, levels), starts={}), lost
            )
            found.images = self.problem.region[lost].on_grid(found.images, levels)
            found.answers = self.judge.answers(found.images, self.draws[lost])
            saved.take(lost, found, ~worse(saved.answers[:, lost], found.answers, self.criterion[lost]))
        return saved

    def _shares_images(self) -> bool:
        if self.run.spec.queries:  # which make the images this model's own
            return False
        return (
            self.run.spec.in_grid
            and bool(self.run.sources)
            and len(self.run.attackers) == 1
            and self.run.threat.eps is not None
        )

    def _shared_images(self, attacker: Attacker) -> Tensor:
        """Also for the images that this model gets wrong, so that no model has a say in another's images."""

        def craft() -> Crafted:
            if self.kept is not None:
                return Crafted(self.kept.to(self.run.device), None, self.right < 0, [], {}, [])
            return attacker.craft(replace(self.problem, at_clean=self._at_clean(attacker, self.problem)))

        crafted = self.run.session.latest("crafted", (self.keys.images, int(self.batch.ids[0])), craft)
        self.findings.append(crafted.findings)
        return crafted.images

    def _at_clean(self, attacker: Attacker, problem: Problem) -> Probe | None:
        """The first gradient, which neighbouring runs in other bands and budgets share."""
        loss, criterion = attacker.attack.shared_loss(), problem.criterion
        if not self.run.spec.in_grid or loss is None or attacker.oracle.random or attacker.views:
            return None
        free = replace(problem, region=Region(Threat(0), problem.region.clean), oracle=attacker.oracle)
        which = fingerprint([problem.ids, criterion.labels, criterion.aims, criterion.reject, self.run.decisions.views])
        key = self.keys.source, which, loss
        return self.run.session.latest("gradient", key, lambda: free.probe(torch.zeros_like(free.region.clean), loss))

    def _baselines(self, attacked: Tensor) -> dict[str, Tensor]:
        """The columns for no defence, and for an attacker who does not know it, whose points become a start."""
        run, columns = self.run, dict[str, Tensor]()
        if run.undefended:
            judge, attacker = run.undefended
            right = share(judge.answers(self.clean, self.draws) == self.criterion.labels)
            columns.update(undefended_clean=right, undefended=torch.zeros_like(right))
            if len(rows := right.nonzero()[:, 0]):
                answers = judge.tried(attacker, self.problem[rows]).answers
                columns["undefended"][rows] = share(~self.criterion[rows].erred(answers))
        if run.oblivious:
            answers, points = self.answers.clone(), torch.zeros_like(self.clean)
            if len(rows := attacked.nonzero()[:, 0]):
                crafted = run.oblivious.craft(self.problem[rows])
                assert crafted.points is not None
                answers[:, rows], points[rows] = self.judge.answers(crafted.images, self.draws[rows]), crafted.points
                self.stages[OBLIVIOUS] += sum(crafted.cost.values())
            columns["oblivious"] = self._robust(answers)
            self.problem = replace(self.problem, starts={OBLIVIOUS: points})
        return columns

    def _scores(self, images: Tensor) -> Tensor:
        assert self.run.detector is not None
        seed_globals((draws := self.draws.fork("detector")).global_seed(), [images.device])
        return self.run.model.detected(self.run.detector, images, draws)[:, -1]
