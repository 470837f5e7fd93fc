"""Gathering a profile's figures, from its study's cells and from the models themselves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bandprobe.attacks.losses import Goal
from bandprobe.core.progress import progress_bar
from bandprobe.core.randomness import Draws
from bandprobe.core.specs import show_pixels
from bandprobe.data.sources import IndexedData
from bandprobe.evaluation.attacker import Attacker
from bandprobe.evaluation.bench import as_attack
from bandprobe.evaluation.sanity import Checked
from bandprobe.profiling.conclusion import Outcomes
from bandprobe.profiling.spectra import gradient_spectrum, heat_map
from bandprobe.profiling.visibility import visibility
from bandprobe.report.tables import Rate
from bandprobe.study.cells import NONE, Cell
from bandprobe.study.results import Study
from bandprobe.study.workshop import Workshop
from bandprobe.threat.threat import Threat

FAMILIES = ("low", "high", "mid", "random")
TELLING_SUCCESS = 0.75


def sizes_for(shape: torch.Size) -> list[int]:
    return sorted({max(1, min(shape) * eighths // 8) for eighths in (1, 2, 4, 6)})


@dataclass
class Survey:
    workshop: Workshop
    cells: list[Cell]  # one per model and defence

    @property
    def images(self) -> int:
        return self.workshop.bench(self.cells[0].target).data.count or 0

    @property
    def _small(self) -> bool:
        return self.workshop.bench(self.cells[0].target).target.probe.shape[-2:].numel() <= 64**2

    @staticmethod
    def attack(budget: Threat, steps: int) -> str:
        """With no random start, so that all bands share their first gradient."""
        step = show_pixels(budget.eps * min(1, 2.5 / steps) if steps > 0 else 0)
        return f"mim(steps={steps}, step_size={step})" if budget.eps else f"mim(steps={steps})"

    def telling_budget(self, steps: int) -> float:
        """With less, no band fools the first model. With more, they all do."""
        cell = self.cells[0]
        clean, _, draws = self._sample(cell, 32 if self._small else 12)
        subject = self.workshop.bench(cell.target).target
        goal, rows = Goal(subject.judge(clean, draws).mode(0).values.clamp_min(0)), torch.arange(len(clean))
        unit = (1 if cell.threat.norm == "linf" else 2 ** round(np.log2(clean[0].numel()) / 2)) / 255
        for doublings in range(-1, 7):
            budget = Threat(unit * 2**doublings, cell.threat.norm)
            crafted = self._attacker(cell, budget, self.attack(budget, steps)).craft(
                budget, clean[rows], goal[rows], draws[rows]
            )
            stands = subject.judge(crafted.images, draws[rows]).mode(0).values == goal.labels[rows]
            if len(rows := rows[stands.cpu()]) <= (1 - TELLING_SUCCESS) * len(clean):
                break
        return budget.eps

    def subjects(self, results: Study, sizes: list[int]) -> tuple[list[Outcomes], list[dict[str, Any]]]:
        outcomes, described = [], []
        with progress_bar("Mapping", len(self.cells)) as advance:
            for cell in self.cells:
                model, defense = cell.labels["model"], cell.labels["defense"]
                name = model if defense == NONE else f"{model} behind {defense}"
                columns = _columns(results, cell)
                right, labels = columns[NONE]["clean"] >= 0.5, torch.from_numpy(columns[NONE]["label"])
                lost = {band: _lost(each) for band, each in columns.items()}
                rates = {band: _rate(shares[right]) for band, shares in lost.items()}
                means = {family: np.mean([lost[f"{family}({n})"] for n in sizes], 0) for family in FAMILIES}
                outcomes.append(Outcomes(name, model, None if defense == NONE else defense, right, means))
                described.append({
                    "name": name, "right": int(right.sum()), "no_band": rates[NONE],
                    "bands": {family: [rates[f"{family}({n})"] for n in sizes] for family in FAMILIES},
                    **self._spectra(cell, labels),
                })  # fmt: skip
                advance(1)
        return outcomes, described

    def _spectra(self, cell: Cell, labels: Tensor) -> dict[str, Any]:
        bench = self.workshop.bench(cell.target)
        clean, ids, draws = self._sample(cell, 64 if self._small else 16)
        labels = labels[ids].to(clean.device)
        oracle = bench.prober(cell.threat)(bench.target).oracle(bench.target)
        return {
            "heat_map": heat_map(bench.target, clean, labels, draws, 8 if self._small else 6),
            "gradient_spectrum": gradient_spectrum(oracle, clean, labels, draws.fork("spectrum")),
        }

    def visibility(
        self, results: Study, budget: Threat, attack: str, sizes: list[int]
    ) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
        cell, middle = self.cells[0], sizes[len(sizes) // 2]
        clean, ids, draws = self._sample(cell, 16 if self._small else 4)
        bands = [None, *(f"low({n})" for n in sizes[-2::-1]), *(f"{family}({middle})" for family in FAMILIES[1:])]
        threats = [Threat(budget.eps, budget.norm, band, strict=True) for band in bands]
        attacker = replace(self._attacker(cell, budget, attack), white_box=False, others={})
        labels = torch.from_numpy(_columns(results, cell)[NONE]["label"])[ids]
        return visibility(attacker, threats, clean, labels.to(clean.device), draws)

    def _attacker(self, cell: Cell, budget: Threat, attack: str) -> Attacker:
        def make() -> Attacker:
            prober = self.workshop.bench(cell.target).prober(budget)
            return self.workshop.runner(replace(cell, attack=attack), Checked(), prober).attacker

        return replace(self.workshop.once(("surveyor", cell.target), make), attack=as_attack(attack))

    def _sample(self, cell: Cell, count: int) -> tuple[Tensor, Tensor, Draws]:
        bench = self.workshop.bench(cell.target)
        assert isinstance(bench.data, IndexedData)
        batch = bench.data.read(bench.data.sample(count, cell.seed))
        return batch.images.to(bench.device), batch.ids, Draws.of(cell.seed, batch.ids.to(bench.device))


def _columns(results: Study, cell: Cell) -> dict[str, dict[str, np.ndarray]]:
    """The per-image columns of this model and defence, by band."""
    entries = results.select({key: cell.labels[key] for key in ("model", "defense")})
    return {entry["labels"]["band"]: shard.columns for entry, shard in results.finished(entries)}


def _lost(columns: dict[str, np.ndarray]) -> np.ndarray:
    """Of the draws that were right on an image that mostly is, the share that the attack took."""
    return (1 - columns["robust"] / columns["clean"].clip(0.5)).clip(0, 1)


def _rate(shares: np.ndarray) -> Rate:
    return Rate.of(float(shares.mean(dtype=np.float64)), len(shares)) if len(shares) else Rate(0.0, 0.0, 1.0)
