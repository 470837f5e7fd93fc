"""ImageNet's classes, from the lists that timm ships."""

import functools


@functools.cache
def wordnet_ids() -> tuple[str, ...]:
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_names())


@functools.cache
def imagenet_names(classes: int = 1000) -> tuple[str, ...]:
    """Each class's synonyms, joined by commas. A model with 1,001 classes has a background class first."""
    from timm.data import ImageNetInfo

    return ("background",) * (classes - 1000) + tuple(ImageNetInfo().label_descriptions(detailed=False))
