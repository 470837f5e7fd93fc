"""A private, faster copy of a model for the attacker. The judge never uses it."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.randomness import seed_globals
from bandprobe.models.adapter import Adapter
from bandprobe.models.classifier import Model
from bandprobe.models.copying import mirrored
from bandprobe.views.kernels import faster_layer

TOLERANCE = 1e-3
# Making the copy takes a few passes and some milliseconds, which fewer passes, or pixels in them, cannot repay.
FEWEST_PASSES, FEWEST_PIXELS = 12, 300 * 32**2


def fast_copy(
    original: Adapter, probe: Tensor, repaid: bool = True, known: Tensor | None = None
) -> tuple[Adapter, float]:
    """The fastest copy that agrees with the original on `probe`, or else the original.

    Also returns how far past a decision boundary the copy's logits must be for the original to agree.
    `known` holds the original's scores on `probe`, if they are at hand.
    """
    wanted = _scores(original, probe) if known is None else known
    found = checked_rewrite(original, probe, wanted) if repaid else None
    slack = 1e-4 * _spread(wanted) + 4 * _rounding(original, wanted)
    return (found[1], slack + 3 * found[2]) if found else (original, slack)


def checked_rewrite(original: Adapter, probe: Tensor, wanted: Tensor) -> tuple["Rewrite", Adapter, float] | None:
    """The fastest rewrite whose scores on `probe` are near `wanted`, with the copy that it made, and its error."""
    for channels_last in (True, False) if isinstance(original.model, nn.Module) else ():
        try:
            rewrite = Rewrite.traced(original, probe[:1], channels_last)
            candidate = original.around(rewrite(original.model))
            error = float((_scores(candidate, probe) - wanted).abs().max())
        except Exception as failure:
            if is_out_of_memory(failure):
                break
            continue
        if error <= TOLERANCE * _spread(wanted) + 16 * _rounding(original, wanted):
            return rewrite, candidate, error
    return None


def _scores(adapter: Adapter, probe: Tensor) -> Tensor:
    seed_globals(0, [probe.device])
    return adapter(probe).detach().nan_to_num(0.0, 0.0, 0.0)


def _spread(scores: Tensor) -> float:
    return float((scores.amax(1) - scores.amin(1)).mean())


def _rounding(model: Adapter, scores: Tensor) -> float:
    return torch.finfo(scores.dtype if model.like is None else model.like.dtype).eps * float(scores.abs().max())


@dataclass(frozen=True)
class Rewrite:
    """How to make a fast copy of a model, from its weights of the moment. Layers go by their place in `modules()`."""

    pairs: list[tuple[int, int]]  # in which the first feeds the second and nothing else
    shapes: dict[int, torch.Size]  # of the inputs of the layers that may take a faster form
    widens: bool  # a CPU is slow in half precision

    @classmethod
    def traced(cls, original: Adapter, image: Tensor, channels_last: bool) -> "Rewrite":
        assert isinstance(original.model, nn.Module)
        half = original.like is not None and original.like.dtype in (torch.float16, torch.bfloat16)
        model = (plain := cls([], {}, half and image.is_cpu))(original.model)
        pairs, shapes = _trace(original.around(model), image)
        places = {layer: place for place, layer in enumerate(model.modules())}
        sizes = {places[layer]: shape for layer, shape in shapes.items() if channels_last}
        return cls([(places[first], places[second]) for first, second in pairs], sizes, plain.widens)

    def __call__(self, original: Model) -> nn.Module:
        assert isinstance(original, nn.Module)
        model = mirrored(original).float() if self.widens else mirrored(original)
        layers, replacements = list(model.modules()), dict[nn.Module, nn.Module]()
        for first, second in ((layers[first], layers[second]) for first, second in self.pairs):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                assert second.running_mean is not None and second.running_var is not None
                statistics = second.running_mean, second.running_var, second.eps
                first.weight, first.bias = nn.utils.fuse_conv_bn_weights(
                    first.weight, first.bias, *statistics, second.weight, second.bias
                )
                replacements[second] = nn.Sequential(*second.children())  # timm's BatchNormAct2d holds its activation
            elif isinstance(first, nn.ReLU) and isinstance(second, nn.MaxPool2d):
                # They commute, and the ReLU has less to do after the pooling.
                replacements.update({first: nn.Identity(), second: nn.Sequential(second, nn.ReLU())})
        faster = {layers[place]: faster_layer(layers[place], shape) for place, shape in self.shapes.items()}
        return _with_replacements(model, faster | replacements)


def _with_replacements(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements and replacements[child] is not child:
                parent._modules[name] = replacements[child].train(child.training)
    return model


def _trace(adapter: Adapter, image: Tensor) -> tuple[list[tuple[nn.Module, nn.Module]], dict[nn.Module, torch.Size]]:
    """Watch one real call, which works where symbolic tracing would not.

    Returns the pairs of layers in which the first feeds the second and nothing else, and each layer's input shape.
    """
    assert isinstance(adapter.model, nn.Module)
    calls: Counter[nn.Module] = Counter()
    shapes: dict[nn.Module, torch.Size] = {}
    makers: dict[object, nn.Module] = {}
    links: list[tuple[object, nn.Module]] = []

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[layer] += 1
        if inputs:
            shapes[layer] = inputs[0].shape
            links.append((inputs[0].grad_fn, layer))

    def after(layer: nn.Module, inputs: object, output: Tensor) -> None:
        makers[getattr(output, "grad_fn", None)] = layer

    layers = [layer for layer in adapter.model.modules() if _is_plain(layer)]
    hooks = [layer.register_forward_pre_hook(before) for layer in layers]
    hooks += [layer.register_forward_hook(after) for layer in layers]
    try:
        with torch.enable_grad():
            users = _users(adapter(image.detach().requires_grad_()))
    except RuntimeError:  # the model leaves autograd, so its graph cannot vouch for any pair
        return [], shapes
    finally:
        for hook in hooks:
            hook.remove()
    pairs = [(makers[node], layer) for node, layer in links if node is not None and node in makers and users[node] == 1]
    return [(first, second) for first, second in pairs if calls[first] == calls[second] == 1], shapes


def _is_plain(layer: nn.Module) -> bool:
    """A stock layer that nothing watches or modifies."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer):
        return False
    if type(layer) is nn.BatchNorm2d or (
        type(layer).__name__ == "BatchNormAct2d" and isinstance(layer, nn.BatchNorm2d)
    ):
        return not layer.training and layer.running_mean is not None
    return type(layer) in (nn.Conv2d, nn.Linear, nn.MaxPool2d, nn.ReLU)


def _users(output: Tensor) -> Counter[object]:
    """How many operations use each node of the autograd graph."""
    users: Counter[object] = Counter()
    waiting = [output.grad_fn] if output.grad_fn else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            users[node] += 1
            if node is not None and users[node] == 1:
                waiting.append(node)
    return users
