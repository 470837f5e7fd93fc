"""Other people's checkpoints, read without running any code that they hold."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bandprobe.core.errors import InputError, brief
from bandprobe.core.progress import log
from bandprobe.models.heads import last_layer, layers_of, resize_layer
from bandprobe.models.program_files import program_kind
from bandprobe.models.torch_files import read_torch_file
from bandprobe.networks.weights import load_tensors

_HOLDERS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
_DEEPEST = 4
_COUNTERS = ("n_averaged",)  # that PyTorch's weight averaging saves beside the network
_SAME_MODEL = (
    "Name the model it was saved from. If you changed its layers, build it in a function: --model FILE.py:FUNCTION."
)
_WRAPPERS = ("module", "_orig_mod")
_AVERAGED = re.compile(r"(^|[._])(ema|swa|avg|averaged|shadow)(model|net)?\d*[._]", re.IGNORECASE)
# torchvision's published DenseNets say `norm.1` where the network says `norm1`.
_DENSE = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")
# The heads of these networks that only training uses, so that a checkpoint may have them or not.
_AUXILIARY = {"Inception3": ("AuxLogits",), "InceptionV3": ("AuxLogits",), "GoogLeNet": ("aux1", "aux2")}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict in a file, and its description if bandprobe wrote it."""
    if path.suffix.lower() == ".safetensors":
        return load_tensors(path)
    with path.open("rb") as file:
        start = file.read(256).lstrip()
    if start.startswith((b"<", b"version https://git-lfs")):
        raise InputError(f"{path} is a web page or a Git LFS pointer, not a checkpoint. Download the raw file.")
    if kind := program_kind(path):
        raise InputError(f"{path} is a whole model in {kind} form, not a checkpoint. Give it as the model: --model.")
    return _state_dict_in(read_torch_file(path), path), {}


def _state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        if content and all(isinstance(value, Tensor) for value in content.values()):
            return {str(key): value for key, value in content.items()}
        for holder in _HOLDERS:
            if isinstance(content.get(holder), Mapping):
                with suppress(InputError):  # `model` may be the settings
                    return _state_dict_in(content[holder], path)
    # Under their places as prefixes, several copies are told apart as those in one state dict are.
    if state := dict(_weights_below(content, "", _DEEPEST)):
        return state
    found = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise InputError(f"{path} holds {found}, but no weights. Save the state dict alone, or under 'state_dict'.")


def _weights_below(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """The weights of each state dict among nested dicts and lists. An optimiser's state names no weight."""
    if not depth or not isinstance(content, Mapping | list | tuple):
        return
    items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    if any(str(key).endswith("weight") and isinstance(value, Tensor) for key, value in items):
        yield from ((f"{prefix}{key}", value) for key, value in items if isinstance(value, Tensor))
        return
    for key, value in items:
        yield from _weights_below(value, f"{prefix}{key}.", depth - 1)


def load_state(network: nn.Module, state: dict[str, Tensor], origin: object) -> int | None:
    """Load every weight or fail. Returns the new number of classes if the head had to be resized."""
    wanted, auxiliary = network.state_dict(), _auxiliary_prefixes(network)
    if not any(key.endswith("_mask") for key in wanted):
        state = _unpruned(state)
    state = _renamed(state, list(wanted), origin)
    state = {key: value for key, value in state.items() if key in wanted or not key.startswith(auxiliary + _COUNTERS)}
    needed = (key for key in wanted if not key.endswith("num_batches_tracked") and not key.startswith(auxiliary))
    missing = [key for key in needed if key not in state]
    extra = [key for key in state if key not in wanted]
    if missing or extra:
        problem = f"lacks {len(missing)} of the model's weights" if missing else f"has {len(extra)} weights too many"
        raise InputError(f"{origin} {problem}, such as {(missing or extra)[0]!r}. {_SAME_MODEL}")
    classes = _fit_heads(network, state, auxiliary)
    whole = network.state_dict()
    whole.update(state)  # in place, which keeps the layers' version numbers that some of them ask for
    try:
        network.load_state_dict(whole)
    except RuntimeError as error:
        detail = str(error).splitlines()[-1].strip().rstrip(".")
        raise InputError(
            f"{origin} does not fit ({detail or brief(error)}). Name the model it was saved from."
        ) from None
    return classes


def _auxiliary_prefixes(network: nn.Module) -> tuple[str, ...]:
    return tuple(
        f"{name}.{head}.".lstrip(".")
        for name, module in network.named_modules()
        for head in _AUXILIARY.get(type(module).__name__, ())
        if type(module).__module__.startswith(("torchvision.", "timm."))
    )


def _fit_heads(network: nn.Module, state: dict[str, Tensor], auxiliary: tuple[str, ...]) -> int | None:
    """Resize the last layer to its saved size, with every other head that changed as it did."""
    if not (head := last_layer(network)):
        return None
    before, saved = head[1].weight.shape, state[f"{head[0]}.weight".lstrip(".")].shape
    classes = saved[0] if before[0] != saved[0] and before[1:] == saved[1:] else None
    for name, layer in layers_of(network):
        rows = len(layer.weight), len(state.get(key := f"{name}.weight".lstrip("."), layer.weight))
        if rows == (before[0], classes) or (key.startswith(auxiliary) and rows[0] != rows[1]):
            resize_layer(layer, rows[1])
    return classes


def _unpruned(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`torch.nn.utils.prune` saves each weight as the original and a mask, whose product the network uses."""
    state = dict(state)
    for name in [key.removesuffix("_orig") for key in state if key.endswith("_orig")]:
        if f"{name}_mask" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _renamed(state: dict[str, Tensor], wanted: list[str], origin: object) -> dict[str, Tensor]:
    """Match names across DataParallel, torch.compile and a wrapper's attribute such as `model.`."""

    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPERS)

    names = {bare(key): key for key in wanted}
    renamed = {bare(key): value for key, value in state.items()}
    prefix = _prefix(set(renamed), list(names), origin)
    inside = {key.removeprefix(prefix): value for key, value in renamed.items() if key.startswith(prefix)}
    inside = {key: value for key, value in inside.items() if key in names or not _AVERAGED.search(key)}
    if outside := [key for key in renamed if not key.startswith(prefix) or key.removeprefix(prefix) not in inside]:
        log.info(
            "Loaded the weights under %r, and passed over %d others, such as %r.", prefix, len(outside), outside[0]
        )
    return {names.get(key) or names.get(_DENSE.sub(r"\1\2", key), key): value for key, value in inside.items()}


def _prefix(saved: set[str], wanted: list[str], origin: object) -> str:
    """What precedes the names of the trained network's weights, in a file that may hold other copies of it."""
    first = wanted[0] if wanted else ""
    prefixes = {key.removesuffix(first) for key in saved if f".{key}".endswith(f".{first}")}
    found = {prefix: sum(prefix + key in saved for key in wanted) for prefix in prefixes}
    fullest = sorted(prefix for prefix in prefixes if found[prefix] == max(found.values()))
    trained = [prefix for prefix in fullest if not _AVERAGED.search(prefix)] or fullest
    usual = [prefix for prefix in ("", *(f"{holder}." for holder in _HOLDERS)) if prefix in trained]
    if len(trained) > 1 and not usual:
        raise InputError(
            f"{origin} holds the network under both {trained[0]!r} and {trained[1]!r}. "
            "Save the state dict of the one to evaluate alone."
        )
    return (usual or trained or [""])[0]
