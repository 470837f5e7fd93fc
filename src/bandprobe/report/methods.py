"""The paragraphs of a paper that state an evaluation: what was attacked and how, and what came of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bandprobe.core.specs import show_pixels
from bandprobe.core.statistics import SIGN, SIGN_FLIP
from bandprobe.report.citations import papers_of
from bandprobe.report.latex import code, prose
from bandprobe.report.study_labels import norm_name
from bandprobe.report.wording import listing

Setup = dict[str, Any]
MOST_LISTED = 8  # names in one sentence. The tables hold them all
_ATTACKERS = {
    "white-box": "With full knowledge of the model{defences} (white-box), we ran",
    "grey-box": "On the undefended model (grey-box), we ran",
    "transfer": "On {sources}, with no access to the target (transfer), we ran",
    "scores-only": "With at most {queries} queries per image for the model's scores{guided}, we ran",
    "labels-only": "With at most {queries} queries per image for the model's top class{guided}, we ran",
}
_RECIPE = (
    r"Where the attacker cannot use the target, \texttt{auto} takes momentum steps~\cite{dong2018boosting} on random "
    r"views of the image. Where the source allows, it uses a loss on inner features~\cite{li2023improving} and a "
    r"smoothed backward pass~\cite{wang2023rethinking,wu2020skip}."
)
_AUTO = {  # what it means in each setting
    "white-box": r"In the white box, \texttt{auto} is bandprobe's adaptive search, not AutoAttack. It aims at the "
    r"likeliest wrong classes~\cite{croce2020reliable} and replaces gradients that "
    r"mislead~\cite{athalye2018obfuscated}.",
    "grey-box": _RECIPE,
    "transfer": _RECIPE,
    "scores-only": r"With scores alone, \texttt{auto} builds on random search~\cite{andriushchenko2020square} and, "
    r"given a source, on its diversified gradients~\cite{tashiro2020diversity}.",
    "labels-only": r"With labels alone, \texttt{auto} estimates the boundary's normal~\cite{chen2020hopskipjump} and "
    r"searches along an arc~\cite{reza2023cgba}.",
}
_GRADIENT_FREE = (
    r" It also tested a sample of the images with a search that needs no gradient~\cite{andriushchenko2020square}."
)
_BY_KIND = {
    "profile": r"The bands follow Sharma et al.~\cite{sharma2019effectiveness}, and the sensitivity to single "
    r"frequencies Yin et al.~\cite{yin2019fourier}.",
    "rings": r"The search was repeated with the perturbation confined to each ring of DCT frequencies, much as "
    r"Sharma et al.~\cite{sharma2019effectiveness} confined theirs to bands.",
    "certificates": r"The certificates are those of randomised smoothing~\cite{cohen2019certified}, with the bound of "
    r"Clopper and Pearson at sample sizes fixed ahead, which share the failure probability.",
    "corruptions": r"The corruptions follow Hendrycks and Dietterich~\cite{hendrycks2019benchmarking}.",
}
_SPECTRA = r"The comparison of spectra follows Yin et al.~\cite{yin2019fourier}."
_INTERVALS = r"The 95\% interval of a rate is Wilson's~\cite{wilson1927probable}."
_MEDIANS = r"The 95\% interval of a median comes from order statistics, and assumes no distribution."
_TESTS = {  # with what each is used on, and its interval
    SIGN: ("each image is right or wrong", r"the exact sign test~\cite{mcnemar1947note}",
           r"the melded one~\cite{fay2021confidence}"),
    SIGN_FLIP: ("an image's score is a share", "the sign-flip test of the mean, by its normal approximation",
                "found by inverting that test"),
}  # fmt: skip
_DISTANCE_TESTS = r"Distances are compared image by image, with the exact sign test~\cite{mcnemar1947note}."
_HOLM = r"is adjusted for {} by Holm's method~\cite{{holm1979simple}}."


def setup_of(runs: Sequence[Mapping[str, Any]]) -> Setup:
    """The distinct values among the settings of some runs on the same data."""

    def every(*keys: str, among: Sequence[Mapping[str, Any]] = runs) -> list[Any]:
        values = (run.get(key) for run in among for key in keys)
        flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(each for each in flat if each is not None))

    def of(setting: str) -> list[Mapping[str, Any]]:
        return [run for run in runs if run.get("setting", "white-box") == setting]

    attacks = {setting: every("attack", "attacks", among=of(setting)) for setting in _ATTACKERS}
    return {
        **{key: runs[0].get(key) for key in ("data", "images", "image_shape", "detector")},
        "queries": {setting: every("queries", among=of(setting)) for setting in _ATTACKERS},
        "models": every("model", "models"), "defenses": every("defenses"), "bands": every("band"),
        "sources": {setting: every("sources", among=of(setting)) for setting in _ATTACKERS},
        "budgets": {
            norm: sorted(every("eps", "all_eps", among=[run for run in runs if run.get("norm") == norm]))
            for norm in every("norm")
        },
        "distances": every("norm", among=[run for run in runs if run.get("eps") is None]),
        "free": any(not run.get("band") for run in runs),
        "attacks": {
            setting: list(dict.fromkeys(each for spec in specs for each in spec.split(" + ")))
            for setting, specs in attacks.items() if specs
        },
        "targeted": sorted({bool(run.get("targets")) for run in runs}),
        "draws": max(every("judge_draws"), default=1), "seeds": len(every("seed")),
    }  # fmt: skip


def paragraphs(summary: Mapping[str, Any]) -> list[str]:
    """As LaTeX."""
    if summary["kind"] == "study":
        setups, several = summary["grids"], len(summary["grids"]) > 1
        found = []
        for name, setup in setups.items():
            heading = rf"\paragraph{{{prose(name)}.}} " if several else ""
            found += [heading + " ".join(_stated(setup)), prose(" ".join(summary["conclusions"].get(name, [])))]
        tests = [each["test"] for each in summary["standings"] if each["test"]]
        closing = [_INTERVALS, *_tests([each for each in tests if each["difference"] is not None])]
        closing += [_DISTANCE_TESTS] * any(each["difference"] is None for each in tests)
        closing += [f"Each $p$ {_HOLM.format('all the tests of its experiment')}"] * bool(tests)
        if summary["finished"] < summary["cells"]:
            closing.append(prose(f"Only {summary['finished']:,} of the {summary['cells']:,} cells are finished."))
    elif summary["kind"] == "comparison":
        setups = {"": setup_of([run["settings"] | {"images": summary["images"]} for run in summary["runs"]])}
        found = [" ".join([*_stated(setups[""]), _runs(summary["runs"])]), prose(summary["verdict"])]
        closing = [_BY_KIND["corruptions"]] * (summary["axis"] == "severity")
        closing += [*_tests([summary, *summary["parts"], *summary["classes"]])]
        closing += [f"Every $p$ but the main figure's {_HOLM.format('the others of its table')}"]
    else:
        setups = {"": setup_of([{"images": summary.get("images"), **summary["settings"]}])}
        found = [" ".join(_stated(setups[""])), prose(summary["verdict"])]
        rings = summary["kind"] == "profile" and setups[""]["distances"]
        closing = [_BY_KIND.get("rings" if rings else summary["kind"], "")]
        closing += [_SPECTRA] * bool(summary["kind"] == "corruptions" and summary.get("spectrum")) + [_INTERVALS]
    if summary["kind"] != "comparison":
        closing += [_MEDIANS] * any(setup["distances"] for setup in setups.values())
    auto = _AUTO | {"white-box": _AUTO["white-box"] + _GRADIENT_FREE * bool(summary.get("gradient_free_search"))}
    closing[:0] = dict.fromkeys(
        _RECIPE if summary["kind"] == "detection" else auto[setting]  # its named attacks do not know the detector
        for setup in setups.values()
        for setting, specs in setup["attacks"].items()
        if any(spec.partition("(")[0] == "auto" for spec in specs)
    )
    versions = summary["versions"]
    made = rf"We used bandprobe~{prose(versions['bandprobe'])}~\cite{{bandprobe}}"
    made += f" on PyTorch~{prose(versions['torch'].partition('+')[0])}" if "torch" in versions else ""
    if command := summary.get("command"):
        made += f", with this command:\n\\begin{{flushleft}}\\small\n{code(command)}\n\\end{{flushleft}}"
    closing.append(made if command else f"{made}.")
    return [each for each in (*found, " ".join(filter(None, closing))) if each]


def _tests(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """The paired tests that these differences in rates got."""
    used = [wording for method, wording in _TESTS.items() if any(row.get("method") == method for row in rows)]
    for case, test, interval in used:
        opening = f"Where {case}, rates" if len(used) > 1 else "Rates"
        yield f"{opening} are compared on the same images with {test}."
        yield rf"The 95\% interval of a difference is {'then ' * (len(used) > 1)}{interval}."


def _runs(runs: Sequence[Mapping[str, Any]]) -> str:
    def described(run: Mapping[str, Any]) -> str:
        settings = run["settings"]
        weights = f" with the weights {code(str(settings['weights']))}" if settings.get("weights") else ""
        defences = f" behind {_few(map(code, settings['defenses']))}" if settings["defenses"] else ""
        name = "" if run["name"] == settings["model"] else f" ({code(run['name'])})"
        return f"{name} is of {code(settings['model'])}{weights}{defences}"

    return "The first run{}, and the second{}.".format(*map(described, runs))


def _stated(setup: Setup) -> Iterator[str]:
    if setup["models"] and setup["data"]:
        images = f"{setup['images']:,} images of " if setup["images"] else ""
        size = " ({}$\\times${} pixels)".format(*setup["image_shape"][-2:]) if setup["image_shape"] else ""
        yield f"We evaluated {_few(map(code, setup['models']))} on {images}{code(setup['data'])}{size}."
    if setup["defenses"]:
        yield f"As defences we used {_cited(setup['defenses'], 'defense')}."
    if setup["detector"]:
        yield f"The detector was {_cited([setup['detector']], 'detector')}."
    for norm, budgets in setup["budgets"].items():
        if budgets:
            sizes = _few(map(show_pixels, budgets), "or")
            yield prose(
                f"With pixel values from 0 to 1, the perturbation's {norm_name(norm)} norm was at most eps {sizes}."
            )
    if setup["distances"]:
        norms = listing([norm_name(norm) for norm in setup["distances"]], "or")
        yield prose(
            f"With no budget, we sought each image's smallest adversarial perturbation in the {norms} norm. Its size "
            "is the image's distance, which is 0 if the image was misclassified already."
        )
    if setup["bands"]:
        free = "either free or " if setup["free"] else ""
        yield f"The perturbation was {free}confined to the frequencies of {_cited(setup['bands'], 'band', 'or')}."
    for setting, specs in setup["attacks"].items():
        known = {
            "defences": " and its defences" * bool(setup["defenses"]),
            "sources": (sources := _few(map(code, setup["sources"][setting]))),
            "queries": _few((f"{count:,}" for count in setup["queries"][setting]), "or"),
            "guided": f", and gradients from {sources} where it is a source" * bool(sources),
        }
        yield f"{_ATTACKERS[setting].format(**known)} {_cited(specs, 'attack')}."
    if setup["attacks"]:
        kinds = ["targeted" if each else "untargeted" for each in setup["targeted"]]
        yield f"The attacks were {listing(kinds)}."
    if aliases := setup.get("aliases"):
        yield f"In the tables, {_few(f'{prose(name)} is {code(spec)}' for name, spec in aliases.items())}."
    if setup["draws"] > 1:
        yield f"A random model was scored on fresh draws that the attack had not seen, up to {setup['draws']} an image."
    if setup["seeds"] > 1:
        yield f"Figures are means over {setup['seeds']} seeds."


def _cited(specs: Sequence[str], kind: str, last: str = "and") -> str:
    """Each method with its papers. One that was run with many options is named once."""
    methods: dict[str, list[str]] = {}
    for spec in specs:
        methods.setdefault(spec.partition("(")[0], []).append(spec)
    named, seen = [], set[str]()
    for name, own in methods.items():
        keys = [key for key in dict.fromkeys(key for spec in own for key in papers_of(spec, kind)) if key not in seen]
        seen.update(keys)
        shown = code(own[0]) if len(own) == 1 else code(name)
        named.append(
            shown + (rf"~\cite{{{','.join(keys)}}}" if keys else "") + f" in {len(own)} variants" * (len(own) > 1)
        )
    return listing(named, last)


def _few(names: Iterable[str], last: str = "and") -> str:
    every = list(names)
    if len(every) > MOST_LISTED:
        every[MOST_LISTED - 1 :] = [f"{len(every) - MOST_LISTED + 1:,} others"]
    return listing(every, last)
