"""`certify`: accuracy that is proven, by randomised smoothing."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from bandprobe.core.errors import InputError, quoted
from bandprobe.core.files import PathLike
from bandprobe.core.sequential import SequentialTest
from bandprobe.defenses.catalog import as_defenses, smoothing, split_defenses
from bandprobe.defenses.contract import Defense
from bandprobe.defenses.smoothing import Smoothing
from bandprobe.engine.certifying import Certification
from bandprobe.engine.description import command_of, label_names, settings_of, typed
from bandprobe.engine.execute import executed
from bandprobe.engine.run import Run
from bandprobe.engine.session import Session
from bandprobe.engine.spec import DataSpec, ModelSpec, RunSpec, as_threats, listed
from bandprobe.results.certificates import Certificates, summarise_certificates
from bandprobe.threat.threat import Threat

USUAL_RADII = (0.5, 1, 2)  # in sigmas. At 3, even unanimous votes must number 8,000
ATTACKED_VOTES = 4  # the attack sees a smoothing with so many. Its images are judged on many more
USUAL_ATTACK = "auto(passes=500)"  # with no limit it would cost more than the proof
MOST_DRAWS = 10**9
_IDLE = ("eps", "all_eps", "norm", "band", "strict", "includes_auto", "targets", "sources", "judge_draws")


def certify(
    model: Any,
    data: Any,
    sigma: float,
    radii: float | Sequence[float] | None = None,
    *,
    alpha: float = 0.001,
    draws: int = 100_000,
    attack: Any = USUAL_ATTACK,
    defense: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    assume: str | Sequence[str] = (),
    keep_mode: bool = False,
    checks: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    shard: int | None = None,
) -> Certificates:
    """Prove how much accuracy the smoothed model keeps under any L2 perturbation, and attack what is not proven.

    Args:
        sigma: the spread of the Gaussian noise under which the model votes, in [0, 1] pixel units.
        radii: the L2 radii to prove. Left out, 0.5, 1 and 2 times sigma.
        alpha: the most that each image's proof may be false with, at all its radii together.
        draws: the most votes for one image. Most images need far fewer.
        attack: for the upper bound, as in `evaluate`. None gives the proof alone, and "auto" has no limit.
        defense: what stands between the noise and the model, such as "diffusion". The rest is as in `evaluate`.
    """
    for name, value, most in (("sigma", sigma, math.inf), ("alpha", alpha, 0.5)):
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < most:
            raise InputError(f"{name} is {quoted(value)}. Give a number above 0{' and below 0.5' * (most < 1)}.")
    if isinstance(draws, bool) or not isinstance(draws, Integral) or not 1 <= draws <= MOST_DRAWS:
        raise InputError(f"draws is {quoted(draws)}. Give a whole number from 1 to {MOST_DRAWS:,}.")
    sigma, test = float(sigma), SequentialTest(float(alpha), int(draws))
    given = [round(sigma * each, 12) for each in USUAL_RADII] if radii is None else np.ravel(radii)
    if not len(given) or not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in given):
        raise InputError(f"The radii are {quoted(radii)}. Give numbers of 0 or more, such as [0.25, 0.5].")
    threats, attacks = as_threats([Threat(float(each), "l2") for each in given]), attack not in (None, "none")
    model, behind = _unsmoothed(model, defense, sigma)
    spec = RunSpec(
        ModelSpec(model, assume=listed(assume), keep_mode=keep_mode), DataSpec(data), threats,
        listed(attack) if attacks else ("noise",), (smoothing(sigma, ATTACKED_VOTES, alpha=1), *behind), seed=seed,
        shard=shard, checks=checks, certification=Certification(test, attacks),
    )  # fmt: skip
    with Session(device, batch_size) as session:
        run = Run(session, spec)
        with executed(run, "certify", out, overwrite, workers) as (whole, folder):
            own = {"sigma": sigma, "radii": [each.eps for each in threats], "alpha": test.alpha, "draws": test.draws}
            settings = {key: value for key, value in settings_of(run).items() if key not in _IDLE} | own
            settings |= {"defenses": settings["defenses"][1:], "attack": settings["attack"] if attacks else None}
            flags = own | {"defense": tuple(map(typed, behind))} | ({} if attacks else {"attack": "none"})
            described = {"settings": settings, "command": command_of(run, "certify", **dict.fromkeys(_IDLE), **flags)}
            reach = sigma * NormalDist().inv_cdf(float(test.lower_bound(np.array(draws), draws)))
            columns = whole.columns | label_names(run, whole.columns["label"])
            result = Certificates(summarise_certificates(whole, described, max(0.0, reach)), columns)
            if folder:
                result.write(folder)
    return result


def _unsmoothed(model: Any, defense: Any, sigma: float) -> tuple[Any, tuple[Defense, ...]]:
    """The model and the defences that vote. A smoothing in front of them is the one to be proven."""
    model, declared = split_defenses(model)
    chain = (*as_defenses(defense), *declared)
    chain = chain[1:] if chain and isinstance(chain[0], Smoothing) and chain[0].sigma == sigma else chain
    if any(isinstance(each, Smoothing) for each in chain):
        raise InputError(
            f"certify adds the smoothing itself, with sigma {sigma:g} and in front of all else. Leave out that defence."
        )
    return model, chain
