"""Telling from one watched pass that a model is an ordinary network, whose own gradient needs no further check."""

from typing import Any

import torch
from torch import Tensor

from bandprobe.views import rules
from bandprobe.views.randomness import differ
from bandprobe.views.tape import QuietMode, about, flat, storage

# Each is deterministic, and has a gradient that is true and does not saturate.
SMOOTH = {
    *rules.MOVES, *rules.LAYERS, *rules.CASTS, "add", "sub", "mul", "div", "mean", "sum", "cat", "bmm", "relu", "gelu",
    "silu", "leaky_relu", "native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm",
    "native_layer_norm", "native_group_norm", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d",
    "constant_pad_nd", "as_strided", "_reshape_alias", "upsample_bilinear2d", "_upsample_bilinear2d_aa",
    "_scaled_dot_product_flash_attention_for_cpu",
}  # fmt: skip
_READ_NO_VALUES = rules.UNRELATED - {"_local_scalar_dense", "lift_fresh"}


class _Witness(QuietMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.derived, self.ordinary, self.bytes = {storage(images)}, True, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, (name, _, random) = op(*args, **(kwargs or {})), about(op)
        self.ordinary &= not random and name != "lift_fresh"  # which is how values from NumPy come in
        inputs = [each for each in flat(args) if isinstance(each, Tensor) and storage(each) in self.derived]
        if inputs and name not in _READ_NO_VALUES:
            tracked = torch.is_grad_enabled() and all(x.requires_grad and not x._backward_hooks for x in inputs)
            self.ordinary &= tracked and name in SMOOTH and "rounding_mode" not in (kwargs or {})
            output = result[0] if isinstance(result, list | tuple) else result
            if isinstance(output, Tensor) and storage(output) not in self.derived:
                self.derived.add(storage(output))
                self.bytes += output.nbytes
        return result


def ordinary_bytes(classify: Any, image: Tensor, wanted: Tensor) -> int | None:
    """What a pass on the image computes, or None unless all of that is smooth and under autograd.

    `wanted` holds its scores from a pass without autograd, where a model may do something else.
    """
    image = image.detach().clone().requires_grad_()
    try:
        with torch.enable_grad(), _Witness(image) as witness:
            logits = classify(image)
    except Exception:  # the thorough checks will say why
        return None
    same = logits.requires_grad and not differ(logits.detach(), wanted.to(logits), 1e-4)
    return witness.bytes if witness.ordinary and same else None
