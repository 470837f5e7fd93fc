"""A profile at one budget: success against the size of bands, and maps of sensitivity and visibility."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.criterion import Criterion
from bandprobe.core.devices import commonest
from bandprobe.core.progress import log, progress_bar
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import build
from bandprobe.core.specs import show_pixels
from bandprobe.data.sources import IndexedData
from bandprobe.engine.attacker import Attacker
from bandprobe.engine.judge import Judge
from bandprobe.engine.run import Run
from bandprobe.report.profile_tables import profile_text
from bandprobe.report.tables import Rate
from bandprobe.results.study import Study
from bandprobe.tasks.profiling.conclusion import Outcomes, conclusion
from bandprobe.tasks.profiling.spectra import gradient_spectrum, heat_map
from bandprobe.tasks.profiling.survey import Survey, columns_by_band, is_small, subject_of
from bandprobe.tasks.profiling.visibility import visibility
from bandprobe.tasks.study.cells import NONE
from bandprobe.threat.threat import Threat

FAMILIES = ("low", "high", "mid", "random")
TELLING_SUCCESS = 0.75


def sizes_for(shape: torch.Size) -> list[int]:
    return sorted({max(1, min(shape) * eighths // 8) for eighths in (1, 2, 4, 6)})


class Sweep(Survey):
    IMAGES, STEPS = (256, 48), 10

    def __post_init__(self) -> None:
        self.sizes, eps = sizes_for(self.runs[0].images.probe.shape[-2:]), self.eps
        self.threat = Threat(self._telling_budget() if eps is None else eps, self.runs[0].threat.norm)
        self.attack = self._attack(self.threat.eps or 0)
        log.info("Profiling at %s, on %d images.", self.threat, self.runs[0].data.count)

    def grid(self) -> dict[str, Any]:
        bands = [NONE, *(f"{family}({n})" for family in FAMILIES for n in self.sizes)]
        return {"eps": [self.threat.eps], "attacks": [[self.attack]], "bands": bands}

    def figures(self, results: Study) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        outcomes, subjects = self._subjects(results)
        visible, gallery = self._visibility(results)
        verdict = conclusion(outcomes, self.setting)
        return {"verdict": verdict, "sizes": self.sizes, "subjects": subjects, "visibility": visible}, gallery

    def text(self, summary: dict[str, Any]) -> str:
        return profile_text(summary)

    def _attack(self, eps: float) -> str:
        """With no random start, so that all bands share their first gradient."""
        step = show_pixels(eps * min(1, 2.5 / self.steps) if self.steps > 0 else 0)
        return f"mim(steps={self.steps}, step_size={step})" if eps else f"mim(steps={self.steps})"

    def _telling_budget(self) -> float:
        """The smallest doubling of a small budget at which the attack with no band fools 3 images in 4."""
        run = self.runs[0]
        clean, ids, draws = _sample(run, 32 if is_small(run) else 12)
        judge, rows = Judge(run.model, run.model.judge_draws), torch.arange(len(clean))
        criterion = Criterion(commonest(judge.answers(clean, draws)).clamp_min(0))
        unit = 2 ** round(np.log2(run.threat.constraint.size_of_ones(clean[0].shape))) / 255
        for doublings in range(-1, 7):
            budget = Threat(eps := float(unit * 2**doublings), run.threat.norm)
            attacker = self._attacker(budget, self._attack(eps))
            crafted = attacker.craft(run.problem(budget, clean, criterion, ids)[rows])
            stands = commonest(judge.answers(crafted.images, draws[rows])) == criterion.labels[rows]
            if len(rows := rows[stands.cpu()]) <= (1 - TELLING_SUCCESS) * len(clean):
                break
        return eps

    def _subjects(self, results: Study) -> tuple[list[Outcomes], list[dict[str, Any]]]:
        outcomes, described, sizes = [], [], self.sizes
        with progress_bar("Mapping", len(self.cells)) as advance:
            for cell, run in zip(self.cells, self.runs, strict=True):
                columns = columns_by_band(results, cell)
                right, labels = columns[NONE]["clean"] >= 0.5, torch.from_numpy(columns[NONE]["label"])
                lost = {band: _lost(each) for band, each in columns.items()}
                rates = {band: _rate(shares[right]) for band, shares in lost.items()}
                means = {family: np.mean([lost[f"{family}({n})"] for n in sizes], 0) for family in FAMILIES}
                outcomes.append(Outcomes(*subject_of(cell), right, means))
                described.append({
                    "name": outcomes[-1].name, "right": int(right.sum()), "no_band": rates[NONE],
                    "bands": {family: [rates[f"{family}({n})"] for n in sizes] for family in FAMILIES},
                    **self._spectra(_at(run, self.threat), labels),
                })  # fmt: skip
                advance(1)
        return outcomes, described

    def _spectra(self, run: Run, labels: Tensor) -> dict[str, Any]:
        clean, ids, draws = _sample(run, 64 if is_small(run) else 16)
        labels = labels[ids].to(clean.device)
        oracle = run.views("model", run.model)[0]
        return {
            "heat_map": heat_map(run.model, clean, labels, draws, 8 if is_small(run) else 6),
            "gradient_spectrum": gradient_spectrum(oracle, clean, labels, draws.fork("spectrum")),
        }

    def _visibility(self, results: Study) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
        budget, sizes = self.threat, self.sizes
        cell, middle = self.cells[0], sizes[len(sizes) // 2]
        clean, ids, _ = _sample(self.runs[0], 16 if is_small(self.runs[0]) else 4)
        bands = [None, *(f"low({n})" for n in sizes[-2::-1]), *(f"{family}({middle})" for family in FAMILIES[1:])]
        threats = [Threat(budget.eps, budget.norm, band, strict=True) for band in bands]
        attacker = replace(self._attacker(budget, self.attack), white_box=False, views={})
        labels = torch.from_numpy(columns_by_band(results, cell)[NONE]["label"])[ids]
        criterion = Criterion(labels.to(clean.device))
        return visibility(attacker, [(each, self.runs[0].problem(each, clean, criterion, ids)) for each in threats])

    def _attacker(self, budget: Threat, attack: str) -> Attacker:
        run = self.runs[0].session.once("surveyor", lambda: _at(self.runs[0], budget, attack).decide())
        return replace(run.attackers[0], attack=build(attack, "attack"))


def _at(run: Run, budget: Threat, attack: str = "mim") -> Run:
    return Run(run.session, replace(run.spec, threats=(budget,), attacks=(attack,)))


def _sample(run: Run, count: int) -> tuple[Tensor, Tensor, Draws]:
    assert isinstance(run.data, IndexedData)
    batch = run.data.read(run.data.sample(count, run.spec.seed))
    return batch.images.to(run.device), batch.ids, run.draws(batch.ids)


def _lost(columns: dict[str, np.ndarray]) -> np.ndarray:
    """Per image, the share of its clean accuracy that the attack took. It holds for images that are mostly right."""
    return (1 - columns["robust"] / columns["clean"].clip(0.5)).clip(0, 1)


def _rate(shares: np.ndarray) -> Rate:
    return Rate.of(float(shares.mean(dtype=np.float64)), len(shares)) if len(shares) else Rate(0.0, 0.0, 1.0)
