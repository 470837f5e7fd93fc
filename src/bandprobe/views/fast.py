"""A private, faster copy of a model for the attacker. The judge never uses it."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.randomness import seed_globals
from bandprobe.models.adapter import Adapter
from bandprobe.models.copying import copied
from bandprobe.views.kernels import CoarseBackward, faster_layer, is_dense

TOLERANCE = 1e-3
COARSE_CHANNELS = 16  # with fewer, converting the gradient costs what the products save


def fast_copy(original: Adapter, probe: Tensor) -> tuple[Adapter, float]:
    """The fastest copy that agrees with the original on `probe`, or else the original.

    Also returns how far past a decision boundary the copy's logits must be for the original to agree.
    """

    def scores(adapter: Adapter) -> Tensor:
        seed_globals(0, [probe.device])
        return adapter(probe).detach().nan_to_num(0.0, 0.0, 0.0)

    wanted = scores(original)
    spread = float((wanted.amax(1) - wanted.amin(1)).mean())
    rounding = torch.finfo(wanted.dtype if original.like is None else original.like.dtype).eps * float(
        wanted.abs().max()
    )
    slack = 1e-4 * spread + 4 * rounding
    if isinstance(original.model, nn.Module):
        for channels_last in (True, False):
            try:
                candidate = original.around(_optimised(original, probe, channels_last))
                error = float((scores(candidate) - wanted).abs().max())
            except Exception as failure:
                if is_out_of_memory(failure):
                    break
                continue
            if error <= TOLERANCE * spread + 16 * rounding:
                return candidate, slack + 3 * error
    return original, slack


def _optimised(original: Adapter, probe: Tensor, channels_last: bool) -> nn.Module:
    assert isinstance(original.model, nn.Module)
    model = copied(original.model).requires_grad_(False)
    if original.like is not None and original.like.dtype in (torch.float16, torch.bfloat16) and probe.is_cpu:
        model.float()
    pairs, shapes = _trace(original.around(model), probe[:1])
    replacements: dict[nn.Module, nn.Module] = {}
    for first, second in pairs:
        if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
            assert second.running_mean is not None and second.running_var is not None
            first.weight, first.bias = nn.utils.fuse_conv_bn_weights(
                first.weight,
                first.bias,
                second.running_mean,
                second.running_var,
                second.eps,
                second.weight,
                second.bias,
            )
            replacements[second] = nn.Sequential(*second.children())  # timm's BatchNormAct2d holds its activation
        elif isinstance(first, nn.ReLU) and isinstance(second, nn.MaxPool2d):
            # They commute, and the ReLU has less to do after the pooling.
            replacements.update({first: nn.Identity(), second: nn.Sequential(second, nn.ReLU())})
    if channels_last:
        replacements = {layer: faster_layer(layer, shape) for layer, shape in shapes.items()} | replacements
    return _with_replacements(model, replacements)


def coarse_copy(model: nn.Module) -> nn.Module:
    """The same model on the same weights, with the backward pass of its convolutions in bfloat16."""
    model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and _is_plain(layer)]
    worthwhile = (layer for layer in layers if is_dense(layer) and min(layer.weight.shape[:2]) >= COARSE_CHANNELS)
    return _with_replacements(model, {layer: CoarseBackward(layer) for layer in worthwhile})


def _with_replacements(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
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
