"""A second device on a machine that has none. Its tensors lie in ordinary memory, marked by their storage.

Like a GPU it refuses NumPy and operands from the CPU. With `limited`, it also lacks float64 and `mode`, as MPS does.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, CPU = torch.device("mps", 0), torch.device("cpu")
# These take operands from both devices, and leave each where it is.
_CROSSING = ("copy_", "__set__", "__setitem__", "_has_compatible_shallow_copy_type", "backward", "_parse_to")


def is_there(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "simulated", False)


def _is_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith(DEVICE.type)


class SimulatedDevice(TorchFunctionMode):
    def __init__(self, limited):
        super().__init__()
        self.limited = limited

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = any(map(is_there, tensors))
        if name == "__get__" and there and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name in _CROSSING:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._moved(function, args, kwargs)
        if name == "grad":
            return tuple(self._marked(g, is_there(x)) for g, x in zip(function(*args, **kwargs), args[1], strict=True))
        if (device := kwargs.get("device")) is not None:
            return self._marked(
                function(*args, **kwargs | {"device": CPU if _is_device(device) else device}), _is_device(device)
            )
        if there:
            self._check(name, tensors)
        return self._marked(function(*args, **kwargs), there)

    def _check(self, name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "mode" and self.limited:
            raise NotImplementedError("The operator 'aten::mode' is not currently implemented for the MPS device.")
        operands = tensors[:1] if name == "__getitem__" else tensors
        if name != "__deepcopy__" and any(each.ndim and not is_there(each) for each in operands):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def _moved(self, function, args, kwargs):
        source, *rest = args
        places = [each for each in (*rest, *kwargs.values()) if isinstance(each, str | torch.device | Tensor)]
        there = any(_is_device(each) or is_there(each) for each in places)
        there = there if places or function.__name__ == "cpu" else is_there(source)
        rest, kwargs = tree_map(lambda each: CPU if _is_device(each) else each, (rest, kwargs))
        result = function(source, *rest, **kwargs)
        return self._marked(result.clone() if there != is_there(source) else result, there)

    def _marked(self, result, there):
        for each in tree_leaves(result) if there else ():
            if isinstance(each, Tensor):
                if self.limited and each.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
                each.untyped_storage().simulated = True
        return result
