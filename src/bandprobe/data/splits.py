"""Choosing the training or the test part of data that holds both."""

from collections.abc import Collection

from bandprobe.core.errors import InputError, quoted, suggest

# In order of preference.
TRAINING = ("train", "training")
HELD_OUT = ("test", "testing", "validation", "valid", "val")
SPLITS = (*TRAINING, *HELD_OUT)


class Split(str):
    """A split that the user named, as in `data.npz:val`, for which no other may stand in."""


def find_split(wanted: str, present: Collection[str]) -> str | None:
    names = {name.lower(): name for name in present}
    alike = () if isinstance(wanted, Split) else {"train": TRAINING, "test": HELD_OUT}.get(wanted, ())
    return next((names[name] for name in (wanted.lower(), *alike) if name in names), None)


def choose_split(wanted: str, present: Collection[str], name: str | None) -> str:
    """`name` is the path of the data, if it has one."""
    if (found := find_split(wanted, present)) is not None:
        return found
    if isinstance(wanted, Split) or wanted not in ("train", "test") or not present:
        raise InputError(f"{name or 'The data'} has no split {quoted(str(wanted))}. {suggest(wanted, present)}")
    other = sorted(present)[0]
    purpose, risk = {
        "test": ("test", "A model's own training images flatter it"),
        "train": ("training", "A model that is trained or calibrated on its test images looks better than it is"),
    }[wanted]
    raise InputError(
        f"{name or 'The data'} holds no {purpose} images, only the splits {sorted(present)}. {risk}. "
        f"To use them all the same, give {f'{name}:{other}' if name else f'data[{other!r}]'}"
    )


def split_name(name: str, split: str | None) -> str:
    """What the data is called in records. `split` is None if it has only one part."""
    return f"{name}:{split}" if split and split != "test" else name


def no_splits(name: object, split: str) -> InputError:
    return InputError(
        f"{name} has no splits to choose from. Leave out :{split}, or give the part's own file or folder."
    )
