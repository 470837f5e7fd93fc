"""Which papers each method comes from, and their BibTeX entries."""

import re
from collections.abc import Iterable
from importlib.resources import files

from bandprobe.core.usercode import is_reference
from bandprobe.report.latex import escaped

_LOW_FREQUENCY, _MIXUP = "sharma2019effectiveness", "pang2020mixup"
# By kind and name, as in the registry. The keys are those of references.bib.
PAPERS = {
    "attack": {
        "fgsm": "goodfellow2015explaining", "bim": "kurakin2017adversarial", "pgd": "madry2018towards",
        "mim": "dong2018boosting", "ni": "lin2020nesterov", "di": "xie2019improving", "ti": "dong2019evading",
        "si": "lin2020nesterov", "vmi": "wang2021enhancing", "ssa": "long2022frequency", "apgd": "croce2020reliable",
        "square": "andriushchenko2020square", "simba": "guo2019simple", "boundary": "brendel2018decision",
        "fmn": "pintor2021fast", "fab": "croce2020minimally",
        "deepfool": "moosavi2016deepfool", "cw": "carlini2017towards", "bsr": "wang2024boosting",
    },
    "loss": {"margin": "carlini2017towards", "dlr": "croce2020reliable", "features": "li2023improving"},
    "band": dict.fromkeys(("low", "mid", "high", "random", "blur", "resize"), _LOW_FREQUENCY),
    "defense": {
        "resize_pad": "xie2018mitigating", "jpeg": "dziugaite2016study", "bit_depth": "xu2018feature",
        "denoiser": "liao2018defense", "pixeldefend": "song2018pixeldefend", "post_average": "lin2019bandlimiting",
        "smoothing": "cohen2019certified", "diffusion": "nie2022diffusion",
        "mixup_inference": _MIXUP, "gaussian_noise": _MIXUP, "rotation": _MIXUP,
        "crop_pad": f"xie2018mitigating {_MIXUP}", "crop_resize": f"guo2018countering {_MIXUP}",
    },
    "detector": {"pixelcnn": "song2018pixeldefend", "mi_pl": _MIXUP, "mi_ol": _MIXUP},
}  # fmt: skip


def papers_of(spec: str, kind: str) -> list[str]:
    """The keys for a spec. An attack's also cover its loss, and the attacks that it combines."""
    if is_reference(spec):
        return []
    name, _, options = spec.partition("(")
    keys = [PAPERS[kind].get(name, "")]
    if name == "combine":
        keys += [PAPERS[kind].get(word, "") for word in re.findall(r"\b\w+\b(?!=)", options)]
    if kind == "attack":
        keys += [PAPERS["loss"].get(word, "") for word in re.findall(r"\bloss='?(\w+)['(,)]", options)]
    return list(dict.fromkeys(" ".join(keys).split()))


def entries() -> dict[str, str]:
    text = files("bandprobe.report").joinpath("references.bib").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^@\w+\{(\w+),$.*?^\}$", text, re.MULTILINE | re.DOTALL)}


def bibliography(keys: Iterable[str], version: str) -> str:
    """These entries, and one for the release of bandprobe that made the run."""
    ours = (
        "@misc{bandprobe,\n  author = {{The bandprobe contributors}},\n  title = {{bandprobe}},\n"
        f"  howpublished = {{Software, version {escaped(version)}}},\n}}"
    )
    known = entries() | {"bandprobe": ours}
    return "\n\n".join(known[key] for key in dict.fromkeys(keys)) + "\n"
