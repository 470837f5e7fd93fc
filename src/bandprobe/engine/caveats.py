"""What a figure must be read with, given this model and this data."""

from bandprobe.core.findings import Finding
from bandprobe.data.file_data import FileData
from bandprobe.data.overlap import among_training_images
from bandprobe.data.sources import ArrayData, Data, IndexedData
from bandprobe.engine.sample import Sample
from bandprobe.models.classifier import ModelInfo

_IMAGENET = (1000, 1001)


def caveats(data: Data, info: ModelInfo) -> list[Finding]:
    found = []
    if info.among:
        text = f"Only {len(info.among):,} of the model's {info.classes:,} classes competed, as --among says."
        found.append(Finding("among", text))
    elif info.classes in _IMAGENET and _uses_few_classes(data):
        text = (
            f"The data uses far fewer classes than the model's {info.classes:,}, and all of those competed. "
            "Subsets such as ImageNet-A, -R and -100 are usually scored among their own: name them with --among."
        )
        found.append(Finding("all_classes", text))
    seen, tried = among_training_images(data, info.files) if isinstance(data, IndexedData) else (0, 0)
    if seen:
        which = f"the {tried} images" if tried == data.count else f"a sample of {tried} of the {data.count:,} images"
        text = (
            f"The model was trained on {seen} of {which}, so the figures flatter it. "
            "Evaluate it on images that it has not seen."
        )
        found.append(Finding("training_images", text))
    return found


def _uses_few_classes(data: Data) -> bool:
    """Under half of ImageNet's, or of those that so many images of all its classes would show."""
    if data.folder_classes:
        return len(data.folder_classes) <= 500
    labels = data.labels if isinstance(data, ArrayData | FileData) else Sample(data).labels()
    return labels is not None and len(labels.unique()) <= 500 * (1 - 0.999 ** len(labels))
