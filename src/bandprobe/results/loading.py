"""`load_result`."""

from bandprobe.core.errors import InputError
from bandprobe.core.files import PathLike, read_arrays, user_path
from bandprobe.results.comparison import Comparison
from bandprobe.results.corruptions import Corruptions
from bandprobe.results.detection import Detection
from bandprobe.results.evaluation import KeptImages, Result
from bandprobe.results.stored import read_columns, read_summary


def load_result(folder: PathLike) -> Result | Detection | Corruptions | Comparison:
    """What `evaluate`, `detect`, `corruptions` or `compare` returned, from the folder that it or `save` wrote."""
    root = user_path(folder).absolute()
    if not (root / "summary.json").exists():
        raise InputError(f"{root} holds no finished run. Check the path, or run the same command again to finish it.")
    summary = read_summary(root)
    if summary["kind"] == "detection":
        return Detection(summary, read_columns(root, summary), root)
    if summary["kind"] == "corruptions":
        return Corruptions(summary, read_columns(root, summary), read_arrays(root / "gallery.npz"))
    if summary["kind"] == "comparison":
        return Comparison(summary, read_columns(root, summary))
    if summary["kind"] != "evaluation":
        raise InputError(f"{root} holds a {summary['kind']}. Open it with bandprobe.load_study.")
    images = KeptImages(in_memory=True)
    images.drop("the result was loaded from its folder")
    return Result(summary, read_columns(root, summary), read_arrays(root / "gallery.npz"), images)
