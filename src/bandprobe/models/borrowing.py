"""Borrowing a user's model, and handing it back exactly as it came."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from bandprobe.core.randomness import kept_random_state
from bandprobe.core.usercode import users_folders
from bandprobe.models.classifier import Model, first_weight

# The layers whose behaviour depends on the mode. A model with none of them is switched without a note.
_MODAL = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd, nn.RReLU)


class Borrowed:
    """Puts modules in eval mode; closing `stack` restores their modes, buffers and gradients."""

    def __init__(self, stack: ExitStack, keep_mode: bool) -> None:
        self.stack, self.keep_mode = stack, keep_mode
        self.modules: dict[int, nn.Module] = {}
        self.switched = False

    def adopt(self, model: Model) -> None:
        owner = getattr(model, "__self__", model)
        if not isinstance(owner, nn.Module) or id(owner) in self.modules:
            return
        for module in owner.modules():
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                self._remember(module)
                self.switched |= isinstance(module, _MODAL) and module.training and not self.keep_mode
        if not self.keep_mode:
            try:
                owner.eval()
            except NotImplementedError:
                self.switched = False  # torch.export fixed the mode when it made the graph

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Adopt every module as it is called, which finds those that a function closes over."""
        thread = threading.get_ident()

        def adopt(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                self.adopt(module)

        with nn.modules.module.register_module_forward_pre_hook(adopt):
            yield

    def _remember(self, module: nn.Module) -> None:
        if hasattr(module, "training"):
            self.stack.callback(setattr, module, "training", module.training)
        else:  # a frozen TorchScript module has no mode until `eval` gives it one
            self.stack.callback(vars(module).pop, "training", None)
        for name, buffer in module.named_buffers(recurse=False):
            self.stack.callback(_restore, module, name, buffer, buffer.detach().clone())
        for parameter in module.parameters(recurse=False):
            self.stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if buffer.layout == torch.strided and not torch.equal(buffer, values):
        buffer.data = values
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)


@contextmanager
def borrowed(models: list[Model], device: torch.device | None = None, keep_mode: bool = False) -> Iterator[Borrowed]:
    """Inside, autograd works even if the caller turned it off. Afterwards the models and random state are as before."""
    devices = {first_weight(model).device for model in models} | ({device} if device else set())
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(users_folders())
        stack.enter_context(kept_random_state(list(devices)))
        modules = Borrowed(stack, keep_mode)
        for model in models:
            modules.adopt(model)
        yield modules
