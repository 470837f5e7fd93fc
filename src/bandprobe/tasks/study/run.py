"""`run`: from a study file to its results."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.errors import InputError, suggest
from bandprobe.core.files import FORMAT, PathLike, write_json
from bandprobe.core.folders import Folder, claimed_folder
from bandprobe.core.progress import log
from bandprobe.core.registry import spec_of
from bandprobe.core.specs import command_line
from bandprobe.data.matching import check_apart
from bandprobe.data.ranges import Range
from bandprobe.engine.description import model_name, settings_of
from bandprobe.engine.execute import check_workers, execute
from bandprobe.engine.identity import content_of
from bandprobe.engine.run import Run
from bandprobe.engine.sanity import OVERRIDE
from bandprobe.engine.schedule import Schedule, Task
from bandprobe.engine.session import Session
from bandprobe.engine.store import INDEX, Store
from bandprobe.report.page import clear_exports
from bandprobe.results.figures import versions
from bandprobe.results.study import Study
from bandprobe.tasks.study.baselines import baselines_of
from bandprobe.tasks.study.cells import GREY_BOX, NONE, WHITE_BOX, Cell, Names, cells_of
from bandprobe.tasks.study.design import Design, read_design

MAX_ROWS = 50_000_000


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    workers: int | None = None,
    ray: str | None = None,
    data: Any = None,
    limit: int | None = None,
    range: Range | str | None = None,
    label_column: str | int | None = None,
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
        data, limit, range, label_column, names: replace what the study says.
        dry_run: check the study and log its cost, but run and write nothing, and return None.
        overwrite: discard all that `out` holds.
    """
    changes = {"data": data, "limit": limit, "range": range, "label_column": label_column, "names": names or {}}
    design, home = read_design(study, changes)
    store, name = Store(out, overwrite), design.title if isinstance(study, Mapping) else Path(study).name
    check_workers(workers)
    with contextlib.chdir(home), Session(device, batch_size) as session:
        plan = Plan.of(design, session, store)
        plan.command = None if isinstance(study, Mapping) else _command(name, changes)
        if dry_run:
            return None
        # A file that was renamed is still the same study if the folder holds cells of it.
        renamed = any(store.decisions(task.keys.rows) for task in plan.tasks)
        with claimed_folder(
            store.root, {"command": "run", "study": name}, overwrite, plan.inputs(),
            lambda earlier: earlier["command"] == "run" and (renamed or earlier["study"] == name),
        ) as folder:  # fmt: skip
            results = plan.execute(folder, workers, ray)
            results.write_tables(folder)
            results.report()
    return results


def set_up(cell: Cell, design: Design, session: Session) -> Run:
    """The cell's run, or an error that says which of the study's names it is about."""
    for model in (cell.spec.model, *cell.spec.sources):
        try:
            session.model(model)
        except InputError as error:
            near = (
                "" if model.label in design.names else suggest(str(model.label), [*design.names, WHITE_BOX, GREY_BOX])
            )
            raise InputError(f"{error} {near}" if near.startswith("Did") else str(error)) from error
    try:
        return Run(session, cell.spec)
    except InputError as error:
        name = " behind ".join(each for each in (cell.labels["model"], cell.labels["defense"]) if each != NONE)
        raise InputError(f"{name}: {error}".replace(OVERRIDE, "To go on regardless, set checks = false.")) from error


@dataclass
class Plan:
    design: Design
    cells: list[Cell]
    tasks: list[Task]  # one per cell. Cells that are the same evaluation have the same key
    schedule: Schedule
    baselines: dict[str, dict[str, str]]
    command: str | None = None

    @classmethod
    def of(cls, design: Design, session: Session, store: Store, names: Names | None = None) -> "Plan":
        """Checks everything and logs the cost. Nothing is written."""
        cells = cells_of(design, names)
        baselines = baselines_of(design, cells)
        runs = [set_up(cell, design, session) for cell in cells]
        if (rows := sum(run.data.count or 0 for run in runs)) > MAX_ROWS:
            raise InputError(f"The study has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split it, or set a limit.")
        for images in {run.images for run in runs}:
            check_apart(images.data, store.root)
        tasks = [Task.planned(run, store) for run in runs]
        schedule = Schedule(tasks, store, keep_going=True)
        left, cost = sum(bool(task.missing) for task in schedule.tasks), f"{schedule.passes():,}"
        total = len(schedule.tasks)
        log.info("%d of %d cells to run: about %s model passes, or fewer if attacks stop early.", left, total, cost)
        return cls(design, cells, tasks, schedule, baselines)

    def inputs(self) -> Iterator[Path]:
        runs = {
            (task.run.images, task.run.model, *task.run.sources, *map(id, task.run.attacks)): task.run
            for task in self.tasks
        }
        return (path for run in runs.values() for path in run.inputs())

    def execute(self, folder: Folder, workers: int | None, ray: str | None) -> Study:
        self.schedule.store.open(folder)
        # If this run is cut short, the last one's figures must not pass for its own.
        folder.remove(["summary.json", "report.html", "cells.csv", "per_image.csv"])
        clear_exports(folder)
        cells = [
            {"labels": cell.labels, "key": task.keys.rows, "craft": task.keys.images, "settings": _settings(task.run)}
            for cell, task in zip(self.cells, self.tasks, strict=True)
        ]
        self._write_index(folder, cells)
        execute(self.schedule, workers, ray)
        self._write_index(folder, cells)
        return Study(folder.root)

    def _write_index(self, folder: Folder, cells: list[dict[str, Any]]) -> None:
        session, failures = self.tasks[0].run.session, {task.keys.rows: task.failure for task in self.schedule.tasks}
        index = {"format": FORMAT, "title": self.design.title, "about": self.design.about, "versions": versions()}
        index |= {"passes": session.passes - session.shard_passes, "baselines": self.baselines, "command": self.command}
        write_json(folder.new(INDEX), index | {"cells": [each | {"failure": failures[each["key"]]} for each in cells]})


def _command(file: str, changes: Mapping[str, Any]) -> str:
    """What was handed over as a Python object stands there as <its name>."""

    def typed(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if isinstance(value, str | int | None) else f"<{spec_of(value)}>"

    options = {key: typed(changes[key]) for key in ("data", "limit", "label_column")}
    options["range"] = list(span) if isinstance(span := changes["range"], tuple) else span
    names = tuple(f"{name}={typed(value)}" for name, value in changes["names"].items())
    return command_line(["run", file], options | {"name": names})


def _settings(run: Run) -> dict[str, Any]:
    own = {"model": model_name(run, run.spec.model), "own_source": run.spec.model in run.spec.sources}
    return settings_of(run) | own | {"data_content": content_of(run), "folder_classes": None}
