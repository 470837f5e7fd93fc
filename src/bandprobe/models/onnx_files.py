"""ONNX models. ONNX Runtime gives every score that needs no gradient, and a copy in PyTorch gives the gradient."""

import warnings
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from onnx import external_data_helper
from torch import Tensor

from bandprobe.core.errors import InputError, brief
from bandprobe.core.randomness import kept_random_state
from bandprobe.core.rows import straight_through
from bandprobe.models.classifier import SCORE_NAMES
from bandprobe.models.onnx_conversion import converted
from bandprobe.models.onnx_graphs import (
    final_squash,
    folded,
    is_sorted,
    ranked_scores,
    scores_of,
    session_of,
    with_output,
)
from bandprobe.models.onnx_quantised import rounds, smoothed, without_halves, without_integer_operators
from bandprobe.models.opaque import InputShape, Runtime

_DTYPES = {
    "tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}  # fmt: skip
_PROBE_SIDES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 512)


def read_onnx(path: Path) -> tuple[bytes, tuple[Path, ...]]:
    """The model with its weights inside and its scores as its one output, and the files that held those weights."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.node:
        raise ValueError("it holds no graph")
    outside = filter(external_data_helper.uses_external_data, model.graph.initializer)
    files = {(path.parent / external_data_helper.ExternalDataInfo(each).location).resolve() for each in outside}
    if sum(each.stat().st_size for each in (path, *files)) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(f"{path} holds more than 2 GB, the most that can be converted. Evaluate its original.")
    onnx.load_external_data_for_model(model, str(path.parent))
    if scores := ranked_scores(model):
        return with_output(model, scores).SerializeToString(), tuple(sorted(files))
    outputs = [
        each
        for each in model.graph.output
        if each.type.tensor_type.elem_type != onnx.TensorProto.INT64 and not is_sorted(model, each.name)
    ]
    named = [each for name in SCORE_NAMES for each in outputs if each.name.lower() == name]
    flat = [each for each in outputs if len(each.type.tensor_type.shape.dim) == 2]
    if not named and len(flat or outputs) != 1:
        raise InputError(
            f"{path} has the outputs {[each.name for each in model.graph.output]}. "
            "Export it with the class scores alone, or name them 'logits'."
        )
    chosen = (named or flat or outputs)[0]
    del model.graph.output[:]
    model.graph.output.append(chosen)
    return model.SerializeToString(), tuple(sorted(files))


class Onnx(Runtime):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        model, self.session = onnx.load_from_string(content), session_of(content)
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _DTYPES:
            raise InputError(
                f"The ONNX model takes {', '.join(f'{each.name} as a {each.type}' for each in inputs)}. "
                "Export it with one input: a batch of images, as floats or uint8."
            )
        self.dtype = _DTYPES[inputs[0].type]
        self.shape = InputShape.of([side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape])
        if self.shape.most is None and any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node):
            self.shape = replace(self.shape, most=1)  # or an image's scores would depend on the others in its batch
        self.squash = final_squash(model)[0]
        self.outputs = "probabilities" if self.squash == "Softmax" else None
        self.device, self.exact, self.failure = torch.device("cpu"), False, ""
        try:
            with kept_random_state(), torch.inference_mode(False), torch.no_grad():
                self._convert(model)
        except Exception as error:
            self.failure = brief(error)  # it can still be judged, so this matters only once a gradient is asked for

    def _convert(self, model: onnx.ModelProto) -> None:
        coarse = self.dtype == torch.uint8 or rounds(model)
        model = folded(without_integer_operators(without_halves(model)))
        self.squash, logits = final_squash(model)
        model = smoothed(with_output(model, logits))
        self.copy, probe, reference = converted(model), self._probe(), session_of(model.SerializeToString())
        wanted = self.shape.call(lambda part: scores_of(reference, self._levels(part)), probe)
        got = self._logits(probe)
        if not _agree(got, wanted, 1e-3):
            raise ValueError("the copy's scores are not those of ONNX Runtime")
        self.exact = not coarse and _agree(self._squashed(got), self._judged(probe), 1e-4)

    def _probe(self) -> Tensor:
        """Two images of a size that the model takes."""
        generator, errors = torch.Generator().manual_seed(0), []
        for size in [self.shape.size] if self.shape.size else [(side, side) for side in _PROBE_SIDES]:
            images = torch.rand(2, self.shape.channels or 3, *size, generator=generator)
            try:
                self._judged(images)
            except RuntimeError as error:
                errors.append(error)
            else:
                return images
        raise errors[0]

    def run(self, images: Tensor, training: bool) -> Tensor:
        if not (images.requires_grad and torch.is_grad_enabled()):
            return self._judged(images)
        if self.failure:
            raise InputError(
                f"The ONNX model cannot be converted to give gradients ({self.failure}). Attack its original and "
                "judge this file, with --source ORIGINAL, or attack by its scores alone, with --assume no-gradients."
            )
        if images.device != self.device:
            self.copy, self.device = self.copy.to(images.device), images.device
        logits = self._logits(images)
        if not self.exact:
            logits = straight_through(self._unsquashed(self._judged(images), logits.detach()), logits)
        return self._squashed(logits)

    def _levels(self, images: Tensor) -> Tensor:
        """The images as the copy takes them."""
        wide = images.to(torch.promote_types(self.dtype, torch.float32))
        return wide * 255 if self.dtype == torch.uint8 else wide

    def _judged(self, images: Tensor) -> Tensor:
        levels = self._levels(images.detach())
        levels = (levels.round().clamp(0, 255) if self.dtype == torch.uint8 else levels).to(self.dtype)
        return self.shape.call(lambda part: scores_of(self.session, part), levels).flatten(1).to(images)

    def _logits(self, images: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about how onnx2torch slices
            return self.shape.call(self.copy, self._levels(images)).flatten(1).to(images)

    def _squashed(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.squash == "Softmax" else logits.sigmoid() if self.squash else logits

    def _unsquashed(self, scores: Tensor, logits: Tensor) -> Tensor:
        """The logits behind the real scores. The copy's stand in where rounding has made a probability 0 or 1."""
        if self.squash == "Softmax":
            least = scores.where(scores > 0, 1).amin(1, keepdim=True)
            return torch.where(scores > 0, scores.log(), logits.log_softmax(1).minimum((least / 2).log()))
        return torch.where((scores > 0) & (scores < 1), scores.logit(), logits) if self.squash else scores


def _agree(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    wanted = wanted.flatten(1).to(got)
    return got.shape == wanted.shape and bool((got - wanted).abs().max() <= tolerance * wanted.abs().max())
