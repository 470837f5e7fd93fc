"""`profile`: a study of bands, and the measurements that go with it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from bandprobe.core.errors import InputError
from bandprobe.core.files import FORMAT, PathLike, write_arrays, write_json
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.folders import claimed_folder
from bandprobe.core.registry import spec_of
from bandprobe.data.ranges import Range
from bandprobe.engine.execute import check_workers
from bandprobe.engine.session import Session
from bandprobe.engine.store import Store
from bandprobe.models.classifier import info_of
from bandprobe.results.stored import write_report
from bandprobe.tasks.profiling.rings import Rings
from bandprobe.tasks.profiling.survey import is_small
from bandprobe.tasks.profiling.sweep import Sweep
from bandprobe.tasks.study.cells import GREY_BOX, NONE, WHITE_BOX, Names, cells_of
from bandprobe.tasks.study.design import read_design
from bandprobe.tasks.study.run import Plan, set_up
from bandprobe.threat.threat import Threat

MAX_SUBJECTS = 12


@dataclass(repr=False)
class Profile:
    summary: dict[str, Any]  # what summary.json holds
    gallery: dict[str, np.ndarray]
    text: str

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"])

    def __repr__(self) -> str:
        return self.text


def profile(
    model: Any,
    data: Any,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    defenses: Any = (),
    source: Any = None,
    adaptive: bool = True,
    sweep: bool = False,
    steps: int | None = None,
    size: int | None = None,
    limit: int | None = None,
    first_label: int | None = None,
    range: Range | str | None = None,
    label_column: str | int | None = None,
    seed: int = 0,
    checks: bool = True,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Profile:
    """Find the frequencies at which a model gives way: the budget that it takes to fool it in each ring of them.

    Args:
        model: a model, or several to overlay as a list or a dict by name.
        eps: asks for a sweep at this budget.
        sweep: measure attack success against the size of bands in place of the rings, with maps of sensitivity and
            visibility. With no `eps`, at the smallest budget at which an attack with no band fools 3 images in 4.
        defenses: each is overlaid on the bare model. A list inside the list is a chain.
        steps: of the attack in each band. The default is 5, or 10 in a sweep.
        limit: how many images to use. The default is 128 small or 24 large ones, and in a sweep 256 or 48.
        out: write the report here. The same call resumes. The rest is as in `evaluate`.
    """
    names: dict[str, Any] = {}
    models, guards, sources = (_named(each, names) for each in (model, defenses, () if source is None else source))
    if not models or len(models) * (1 + len(guards)) > MAX_SUBJECTS:
        raise InputError(f"A profile overlays 1 to {MAX_SUBJECTS} models and defences. For more, write a study.")
    setting = "transfer" if sources else WHITE_BOX if adaptive or not guards else GREY_BOX
    study = {
        "title": "Frequency profile", "names": names, "data": data, "size": size, "limit": limit or 256,
        "first_label": first_label, "models": models, "defenses": [NONE, *guards], "sources": [sources or setting],
        "norm": norm, "strict": True, "checks": checks, "seeds": seed, "eps": 0 if eps is None else eps,
        "range": range, "label_column": label_column,
    }  # fmt: skip
    design, _ = read_design(study, {})
    check_workers(workers)
    if Threat(eps, norm).constraint.discrete:
        raise InputError("A change to a few pixels has energy at all frequencies, so L0 has no profile. Use l1.")
    with ExitStack() as stack:
        store = Store(stack.enter_context(TemporaryDirectory()) if out is None else out, overwrite)
        session, shared = stack.enter_context(Session(device, batch_size)), Names(design.names)
        unchecked = design.model_copy(update={"checks": False})
        small = is_small(set_up(cells_of(unchecked, shared)[0], design, session))
        kind: type[Sweep | Rings] = Sweep if sweep or eps is not None else Rings
        design = design.model_copy(update={"limit": limit or kind.IMAGES[0 if small else 1]})
        cells = cells_of(design, shared)
        survey = kind(cells, [set_up(cell, design, session) for cell in cells], setting, steps or kind.STEPS, eps)
        plan = Plan.of(design.model_copy(update=survey.grid()), session, store, shared)
        identity = {
            "command": "profile",
            "models, data or settings": fingerprint(each.keys.rows for each in plan.tasks),
        }
        with claimed_folder(store.root, identity, overwrite, plan.inputs()) as folder:
            results = plan.execute(folder, workers, None)
            before = session.passes.copy()
            for failure in results.failures:
                raise InputError(f"The attack on {failure['model']} failed: {failure['failure']}")
            figures, gallery = survey.figures(results)
            named, data, further = (
                dict.fromkeys(entry["settings"]["model"] for entry in results.entries),
                survey.runs[0].data,
                session.passes - before,
            )
            settings = {"models": list(named), "data": data.name, "images": data.count, "setting": setting}
            settings |= {"sources": sources, "attack": survey.attack, **survey.threat.settings(), "seed": seed}
            summary = {
                **figures, "format": FORMAT, "kind": "profile", "threat": str(survey.threat), "images": data.count,
                **{key: results.summary[key] for key in ("findings", "warnings", "versions")}, "settings": settings,
                "passes": {kind: count + further[kind] for kind, count in results.summary["passes"].items()},
            }  # fmt: skip
            if out is not None:
                results.write_tables(folder)
                write_arrays(folder.new("gallery.npz"), gallery)
                write_json(folder.new("summary.json"), summary)
                write_report(folder, ["csv"])
    return Profile(summary, gallery, survey.text(summary))


def _named(things: Any, names: dict[str, Any]) -> list[Any]:
    """The things as a study refers to them. Objects are entered in `names`, each under a name of its own."""
    if isinstance(things, Mapping):
        names.update(things)
        return list(things)
    found: list[Any] = []
    for thing in things if isinstance(things, list | tuple) else [things]:
        if isinstance(thing, list | tuple):
            thing = _named(thing, names)
        elif callable(thing):
            base = spec_of(thing) if hasattr(thing, "spec") else info_of(thing).name
            name = base if base not in names else f"{base} ({len(names) + 1})"
            names[name], thing = thing, name
        found.append(thing)
    return found
