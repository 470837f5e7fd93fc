"""ImageNet's classes, from the lists that timm ships."""

import functools
from collections.abc import Sequence


def may_be_imagenet(classes: int, names: Sequence[str] | None) -> bool:
    """Whether a model has as many classes as ImageNet, and no names that say otherwise."""
    return classes in (1000, 1001) and (not names or "tench" in " ".join(names[:2]))


@functools.cache
def wordnet_ids() -> tuple[str, ...]:
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_names())


@functools.cache
def imagenet_names(classes: int = 1000) -> tuple[str, ...]:
    """Each class's synonyms, joined by commas. A model with 1,001 classes has a background class first."""
    from timm.data import ImageNetInfo

    return ("background",) * (classes - 1000) + tuple(ImageNetInfo().label_descriptions(detailed=False))
