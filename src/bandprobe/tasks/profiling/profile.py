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
from bandprobe.core.progress import log
from bandprobe.core.registry import spec_of
from bandprobe.core.specs import show_pixels
from bandprobe.data.ranges import Range
from bandprobe.engine.execute import check_workers
from bandprobe.engine.session import Session
from bandprobe.engine.store import Store
from bandprobe.models.classifier import info_of
from bandprobe.report.profile_tables import profile_text
from bandprobe.results.stored import write_report
from bandprobe.tasks.profiling.conclusion import conclusion
from bandprobe.tasks.profiling.survey import FAMILIES, Survey, sizes_for
from bandprobe.tasks.study.cells import GREY_BOX, NONE, WHITE_BOX, Names, cells_of
from bandprobe.tasks.study.design import read_design
from bandprobe.tasks.study.run import Plan, set_up
from bandprobe.threat.threat import Threat

MAX_SUBJECTS = 12


@dataclass(repr=False)
class Profile:
    summary: dict[str, Any]  # what summary.json holds
    gallery: dict[str, np.ndarray]

    @property
    def verdict(self) -> str:
        return str(self.summary["verdict"])

    def __repr__(self) -> str:
        return profile_text(self.summary)


def profile(
    model: Any,
    data: Any,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    defenses: Any = (),
    source: Any = None,
    adaptive: bool = True,
    steps: int = 10,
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
    """Find the frequencies at which a model gives way.

    Args:
        model: a model, or several to overlay as a list or a dict by name.
        eps: left out, the smallest doubling of a small budget at which an attack with no band fools 3 images in 4.
        defenses: each is overlaid on the bare model. A list inside the list is a chain.
        steps: of the attack in each band.
        limit: how many images to use. The default is 256 small ones or 48 large ones.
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
    with ExitStack() as stack:
        store = Store(stack.enter_context(TemporaryDirectory()) if out is None else out, overwrite)
        session, shared = stack.enter_context(Session(device, batch_size)), Names(design.names)
        unchecked = design.model_copy(update={"checks": False})
        shape = set_up(cells_of(unchecked, shared)[0], design, session).images.probe.shape[-2:]
        design = design.model_copy(update={"limit": limit or (256 if shape.numel() <= 64**2 else 48)})
        cells, sizes = cells_of(design, shared), sizes_for(shape)
        survey = Survey(cells, [set_up(cell, design, session) for cell in cells])
        budget = Threat(survey.telling_budget(steps) if eps is None else eps, norm)
        attack = survey.attack(budget, steps)
        bands = [NONE, *(f"{family}({n})" for family in FAMILIES for n in sizes)]
        design = design.model_copy(update={"eps": [budget.eps], "attacks": [[attack]], "bands": bands})
        log.info("Profiling at eps %s, on %d images.", show_pixels(budget.eps or 0), survey.images)
        plan = Plan.of(design, session, store, shared)
        identity = {
            "command": "profile",
            "models, data or settings": fingerprint(each.keys.rows for each in plan.tasks),
        }
        with claimed_folder(store.root, identity, overwrite, plan.inputs()) as folder:
            results = plan.execute(folder, workers, None)
            before = session.passes.copy()
            for failure in results.failures:
                raise InputError(f"The attack on {failure['model']} failed: {failure['failure']}")
            outcomes, subjects = survey.subjects(results, budget, sizes)
            visible, gallery = survey.visibility(results, budget, attack, sizes)
            settings = {"images": survey.images, "setting": setting, "sources": sources, "attack": attack}
            settings |= {**budget.settings(), "seed": seed}
            named = dict.fromkeys(entry["settings"]["model"] for entry in results.entries)
            mapping = session.passes - before
            summary = {
                "verdict": conclusion(outcomes, setting), "format": FORMAT, "kind": "profile", "threat": str(budget),
                "images": survey.images, "sizes": sizes, "subjects": subjects, "visibility": visible,
                **{key: results.summary[key] for key in ("findings", "warnings", "versions")},
                "passes": {kind: count + mapping[kind] for kind, count in results.summary["passes"].items()},
                "settings": {"models": list(named), "data": survey.runs[0].data.name, **settings},
            }  # fmt: skip
            if out is not None:
                results.write_tables(folder)
                write_arrays(folder.new("gallery.npz"), gallery)
                write_json(folder.new("summary.json"), summary)
                write_report(folder)
    return Profile(summary, gallery)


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
