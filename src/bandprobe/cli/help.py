"""`--help`: the options by topic, each with a word for its value, and then examples."""

import textwrap
from typing import Any

from typer.core import TyperCommand, TyperGroup

_MODEL = "--model timm/resnet18.a1_in1k --data photos/"
_OWN = "--model mine.py:build --weights best.pt --data held_out/"
_CIFAR = "--model builtin:cifar10-standard --data cifar10 --limit 100"
EXAMPLES = {
    "demo": ["demo --out runs/demo"],
    "evaluate": [
        f"evaluate {_MODEL} --eps 4/255 --out runs/first",
        f"evaluate {_MODEL} --eps 8/255 --band 'low(96)' --defense jpeg --out runs/low",
        f"evaluate {_OWN} --eps 4/255 --fail-under 0.4 --out runs/gate",
    ],
    "certify": [
        "certify --model builtin:cifar10-gaussian --data cifar10 --limit 100 --sigma 0.25 --out runs/proven",
        f"certify {_OWN} --sigma 0.5 --radii 0.5,1 --attack none --out runs/mine",
    ],
    "corruptions": [
        f"corruptions {_MODEL} --out runs/corrupted",
        f"corruptions {_OWN} --corruption noise --corruption fog --severities 1,3 --out runs/some",
    ],
    "compare": ["compare runs/v1 runs/v2 --out runs/change", "compare runs/v1 runs/v2 --fail-if-worse 2"],
    "craft": [f"craft {_MODEL} --eps 16/255 --out runs/crafted"],
    "export": ["export runs/table --out runs/images"],
    "profile": [f"profile {_MODEL} --defense jpeg --out runs/profile"],
    "detect": [f"detect {_CIFAR} --eps 8/255 --detector pixelcnn --out runs/detect"],
    "train": [
        "train adversarial --model mine.py:build --weights best.pt --data train/ --eps 4/255 --out runs/hardened",
        "train standard --model timm/resnet18.a1_in1k --data photos/ --epochs 3 --out runs/tuned",
    ],
    "run": ["run study.toml --dry-run --out runs/table", "run study.toml --workers 4 --out runs/table"],
    "report": ["report runs/first", "report runs/table --save pdf --save tex"],
    "list": ["list", "list attacks"],
}
# For an option's value. Any other goes by the option's own name.
_VALUES = {
    "out": "DIR", "weights": "FILE", "classes": "NAMES", "among": "NAMES", "mean": "R,G,B", "std": "R,G,B",
    "range": "LOW,HIGH", "source": "MODEL", "surrogate": "MODEL", "test": "DATA", "calibration": "DATA",
    "attack": "SPEC", "defense": "SPEC", "detector": "SPEC", "band": "SPEC", "classifier": "PATH", "assume": "WORD",
    "fail_under": "SHARE", "false_positives": "SHARE", "holdout": "SHARE", "test_eps": "EPS", "label_column": "NAME",
    "corruption": "NAME", "parameters": "NAME", "severities": "LIST", "ray": "ADDRESS", "name": "NAME=VALUE",
    "save": "FORMAT", "targets": "KIND", "batch_size": "N", "first_label": "N", "fourier_noise": "RMS", "radii": "LIST",
    **dict.fromkeys(("draws", "epochs", "limit", "reject", "seed", "shard", "size", "steps", "workers"), "N"),
}  # fmt: skip


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write(self, ctx, formatter, {}, EXAMPLES.get(self.name or "", []))


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = [(name, command.help or "") for name, command in self.commands.items()]
        examples = [EXAMPLES[name][0] for name in ("demo", "evaluate", "compare")] + ["evaluate --help"]
        _write(self, ctx, formatter, {"Commands": commands}, examples)


def _write(command: Any, ctx: Any, formatter: Any, sections: dict[str, list[Any]], examples: list[str]) -> None:
    parameters = command.get_params(ctx)
    needed = [
        _term(each) if each.required else f"[{_term(each)}]"
        for each in parameters
        if each.required or each.param_type_name == "argument"
    ]
    formatter.write_usage(ctx.command_path, " ".join([*["COMMAND"] * bool(sections), *needed, "[OPTIONS]"]))
    formatter.write_paragraph()
    formatter.write_text(command.help or "")
    for each in parameters:
        topic = each.rich_help_panel if isinstance(getattr(each, "rich_help_panel", None), str) else "Options"
        default = type(each.default) in (str, int, float) or hasattr(each.default, "__fspath__")
        text = f"{each.help or ''}{f' Default: {each.default}.' * default}".strip()
        sections.setdefault("Arguments" if each.param_type_name == "argument" else topic, []).append(
            (_term(each), text)
        )
    for topic, rows in sections.items():
        with formatter.section(topic):
            formatter.write_dl(rows, col_max=24)
    with formatter.section("Examples"):
        for example in examples:
            # An option stays with its value, and the lines can be pasted as they are.
            joined = " --".join(part.replace(" ", "\0") for part in f"bandprobe {example}".split(" --"))
            lines = textwrap.wrap(joined, formatter.width - 8, break_long_words=False, break_on_hyphens=False)
            formatter.write("  " + " \\\n      ".join(lines).replace("\0", " ") + "\n")


def _term(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.name.upper())
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    return f"{names} {parameter.metavar or _VALUES.get(parameter.name, parameter.name.upper())}"
