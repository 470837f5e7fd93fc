"""`run`: from a study file to its results."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import FORMAT, IDENTITY, PathLike, claimed_folder, read_json, user_path, write_json
from bandprobe.core.progress import log, progress_bar
from bandprobe.core.registry import spec_of
from bandprobe.data.matching import check_apart
from bandprobe.evaluation.summary import versions
from bandprobe.models.classifier import info_of
from bandprobe.report.page import clear_exports
from bandprobe.study.archive import Archive
from bandprobe.study.cells import cells_of
from bandprobe.study.design import Design, read_design
from bandprobe.study.jobs import Task
from bandprobe.study.plan import Planner
from bandprobe.study.results import Study
from bandprobe.study.schedule import Schedule
from bandprobe.study.workers import work_together
from bandprobe.study.workshop import Setup, Workshop

MAX_WORKERS = 1024


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    workers: int | None = None,
    ray: str | None = None,
    data: Any = None,
    limit: int | None = None,
    names: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
) -> Study | None:
    """Run every cell of a study that `out` does not hold yet, and write its report.

    Args:
        study: a TOML file, or a dict of the same keys, whose `data` and `names` may hold Python objects.
        workers: how many processes share this machine's cores or GPUs, or the cluster's.
        ray: the address of a Ray cluster to run on.
        data, limit, names: replace what the study says.
        dry_run: check the study and log its cost, but run and write nothing, and return None.
        overwrite: discard all that `out` holds.
    """
    design, home = read_design(study, {"data": data, "limit": limit, "names": names or {}})
    folder = user_path(out).absolute()
    setup = Setup(design.names, home, device, batch_size)
    name = design.title if isinstance(study, Mapping) else Path(study).name
    with Workshop(setup) as workshop:
        work = Work.planned(design, workshop, folder, overwrite, workers, ray)
        if dry_run:
            return None
        identity = {"command": "run", "study": name}
        # A file that was renamed is still the same study if the folder holds cells of it.
        if any(work.archive.probes(task.key) for task in work.tasks) and (folder / IDENTITY).exists():
            identity["study"] = read_json(folder / IDENTITY).get("study", name)
        with claimed_folder(folder, identity, overwrite):
            results = work.do()
            results.write()
    return results


@dataclass
class Work:
    design: Design
    workshop: Workshop
    archive: Archive
    tasks: list[Task]
    workers: int | None
    ray: str | None

    @classmethod
    def planned(
        cls, design: Design, workshop: Workshop, folder: Path, afresh: bool, workers: int | None, ray: str | None
    ) -> "Work":
        """Checks everything and logs the cost. Nothing is written."""
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
            raise InputError(f"The number of workers is {quoted(workers)}. Give 1 to {MAX_WORKERS:,}.")
        archive, cells = Archive(folder, afresh), cells_of(design)
        for target in dict.fromkeys(cell.target for cell in cells):
            check_apart(workshop.bench(target).data, folder)
        tasks = Planner(design, workshop, archive).plan(cells)
        schedule = Schedule(tasks, archive, design.keep_images)
        left, cost = len(schedule.unfinished()), f"{schedule.passes():,}"
        total = len({task.key for task in tasks})
        log.info("%d of %d cells to run: about %s model passes, or fewer if attacks stop early.", left, total, cost)
        return cls(design, workshop, archive, tasks, workers, ray)

    def do(self) -> Study:
        """The caller holds the folder."""
        self.archive.open()
        schedule = Schedule(self.tasks, self.archive, self.design.keep_images)
        # If this run is cut short, the last one's figures must not pass for its own.
        for name in ("summary.json", "report.html", "cells.csv", "per_image.csv"):
            (self.archive.root.parent / name).unlink(missing_ok=True)
        clear_exports(self.archive.root.parent)
        self._write_index({})
        schedule.start()
        with progress_bar("Running", schedule.rows()) as schedule.advance:
            if schedule.has_work():
                self._execute(schedule)
        self._write_index(schedule.failures)
        return Study(self.archive.root.parent)

    def _execute(self, schedule: Schedule) -> None:
        if self.ray:
            from bandprobe.study.cluster import ray_workers

            with ray_workers(self.workshop.setup, self.ray, self.workers) as workers:
                work_together(schedule, workers)
        elif self.workers and self.workers > 1:
            from bandprobe.study.local import local_workers

            work_together(schedule, local_workers(self.workshop.setup, self.workers))
        else:
            while taken := schedule.take(0):
                schedule.finish(taken[0], self.workshop.run(taken[1]))

    def _described(self, name: str) -> str:
        options = self.workshop.entry(name).model_dump(exclude={"model"}, exclude_defaults=True)
        details = "; ".join(f"{key} {value}" for key, value in options.items())
        return info_of(self.workshop.model(name)).name + f" ({details})" * bool(details)

    def _write_index(self, failures: dict[str, str]) -> None:
        cells = []
        for task in self.tasks:
            cell, bench = task.cell, self.workshop.bench(task.cell.target)
            settings = {
                "model": self._described(cell.target.model),
                "defenses": [spec_of(each) for each in bench.target.pipeline.defenses],
                "sources": [self._described(name) for name in cell.sources],
                "own_source": cell.target.model in cell.sources,
                "data": bench.data.name,
                "image_shape": list(bench.target.probe.shape[1:]),
                "attack": cell.attack,
                **cell.threat.settings(),
                "detector": cell.detector,
                "judge_draws": bench.target.judge_draws,
            }
            cells.append({
                "labels": task.cell.labels, "key": task.key, "craft": task.craft, "settings": settings,
                "failure": failures.get(task.key),
            })  # fmt: skip
        index = {"format": FORMAT, "title": self.design.title, "about": self.design.about, "versions": versions()}
        write_json(self.archive.index, {**index, "cells": cells})
