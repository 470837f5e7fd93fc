"""`load_result`."""

from pathlib import Path
from typing import Any

from bandprobe.core.errors import InputError, brief
from bandprobe.core.files import PathLike, read_arrays, user_path
from bandprobe.results.certificates import Certificates
from bandprobe.results.comparison import Comparison
from bandprobe.results.corruptions import Corruptions
from bandprobe.results.detection import Detection
from bandprobe.results.evaluation import KeptImages, Result
from bandprobe.results.stored import read_columns, read_summary


def load_result(folder: PathLike) -> Result | Detection | Corruptions | Certificates | Comparison:
    """What `evaluate`, `detect`, `corruptions`, `certify` or `compare` returned, from its folder."""
    root = user_path(folder).absolute()
    if not (root / "summary.json").exists():
        raise InputError(f"{root} holds no finished run. Check the path, or run the same command again to finish it.")
    result = _opened(root, read_summary(root))
    try:
        repr(result)  # which reads most of the summary
        if {len(column) for column in result.columns.values()} != {result.summary["images"]}:
            raise ValueError("its rows are not those of its summary")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{root} does not hold a whole run ({brief(error)}). Run the same command again.") from None
    return result


def _opened(root: Path, summary: dict[str, Any]) -> Result | Detection | Corruptions | Certificates | Comparison:
    if summary["kind"] == "certificates":
        return Certificates(summary, read_columns(root, summary))
    if summary["kind"] == "detection":
        return Detection(summary, read_columns(root, summary), root)
    if summary["kind"] == "corruptions":
        return Corruptions(summary, read_columns(root, summary), read_arrays(root / "gallery.npz"))
    if summary["kind"] == "comparison":
        return Comparison(summary, read_columns(root, summary))
    if summary["kind"] != "evaluation":
        remedy = "Open it with bandprobe.load_study" if summary["kind"] in ("study", "profile") else "Read its files"
        raise InputError(f"{root} holds a {summary['kind']}, not one run's result. {remedy}.")
    images = KeptImages(in_memory=True)
    images.drop("the result was loaded from its folder")
    return Result(summary, read_columns(root, summary), read_arrays(root / "gallery.npz"), images)
