"""A private, faster copy of a model for the attacker. The judge never uses it."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.randomness import seed_globals
from bandprobe.models.adapter import Adapter
from bandprobe.models.kernels import faster_layer

TOLERANCE = 1e-3


def fast_copy(original: Adapter, probe: Tensor) -> tuple[Adapter, float]:
    """The fastest copy that agrees with the original on `probe`, or else the original.

    Also returns how far past a decision boundary the copy's logits must be for the original to agree.
    """

    def scores(adapter: Adapter) -> Tensor:
        seed_globals(0, [probe.device])
        return adapter(probe).nan_to_num(0.0, 0.0, 0.0)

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
    model = copy.deepcopy(original.model).requires_grad_(False)
    if original.like is not None and original.like.dtype in (torch.float16, torch.bfloat16) and probe.is_cpu:
        model.float()
    pairs, shapes = _trace(original.around(model), probe[:1])
    replacements: dict[nn.Module, nn.Module] = {}
    for convolution, norm in pairs:
        assert norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        replacements[norm] = nn.Sequential(*norm.children())  # timm's BatchNormAct2d holds its activation
    if channels_last:
        for layer, shape in shapes.items():
            if faster := faster_layer(layer, shape):
                replacements[layer] = faster
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                parent._modules[name] = replacements[child].train(child.training)
    return model


def _trace(
    adapter: Adapter, image: Tensor
) -> tuple[list[tuple[nn.Conv2d, nn.BatchNorm2d]], dict[nn.Module, torch.Size]]:
    """Watch one real call, which works where tracing would not.

    Returns each convolution whose output goes to a batch norm and nowhere else, and the input shape of each layer.
    """
    assert isinstance(adapter.model, nn.Module)
    calls: Counter[nn.Module] = Counter()
    shapes: dict[nn.Module, torch.Size] = {}
    makers: dict[object, nn.Conv2d] = {}
    pairs = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not inputs:
            return
        calls[layer] += 1
        shapes[layer] = inputs[0].shape
        if type(layer) is nn.Conv2d and output.grad_fn is not None:
            makers[output.grad_fn] = layer
        elif isinstance(layer, nn.BatchNorm2d) and inputs[0].grad_fn in makers:
            pairs.append((inputs[0].grad_fn, layer))

    hooks = [layer.register_forward_hook(note) for layer in adapter.model.modules() if _is_plain(layer)]
    try:
        with torch.enable_grad():
            users = _users(adapter(image.detach().requires_grad_()))
    except RuntimeError:  # the model leaves autograd, so its graph cannot vouch for any pair
        return [], shapes
    finally:
        for hook in hooks:
            hook.remove()
    return [
        (makers[node], norm) for node, norm in pairs if users[node] == calls[norm] == calls[makers[node]] == 1
    ], shapes


def _is_plain(layer: nn.Module) -> bool:
    """A stock layer that nothing watches or modifies."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer):
        return False
    if type(layer) is nn.BatchNorm2d or (
        type(layer).__name__ == "BatchNormAct2d" and isinstance(layer, nn.BatchNorm2d)
    ):
        return not layer.training and layer.running_mean is not None
    return type(layer) in (nn.Conv2d, nn.MaxPool2d)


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
