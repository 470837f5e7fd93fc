"""A float ONNX graph as a PyTorch module, by onnx2torch, after respelling the operators that it does not know."""

import math
import warnings

import onnx
import onnx2torch
from onnx import ModelProto, NodeProto
from torch import nn

from bandprobe.models.onnx_graphs import Rewriter, attributes_of

NEWEST_OPSET = 17  # that onnx2torch knows. Later ones mostly add types, and the copy is checked in any case.


def converted(model: ModelProto) -> nn.Module:
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model = Rewriter(model).apply(_respelled)
    for opset in model.opset_import:
        if opset.domain == "":
            opset.version = min(opset.version, NEWEST_OPSET)
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"  # onnx2torch pastes these into Python source
    with warnings.catch_warnings(action="ignore"):
        return onnx2torch.convert(model).eval().requires_grad_(False)


def _respelled(graph: Rewriter, node: NodeProto) -> list[str] | None:
    attributes, kind, x = attributes_of(node), node.op_type, node.input[0] if node.input else ""
    number = graph.constant
    if kind.startswith("Reduce") and kind != "ReduceSum" and len(node.input) > 1:
        return [graph.add(kind, x, axes=graph.value(node.input[1]).tolist(), keepdims=attributes.get("keepdims", 1))]
    if kind == "Reshape":
        return [graph.add(kind, *node.input)]  # without `allowzero`, which matters only to empty tensors
    if kind == "Clip" and not graph.weights.keys() >= set(node.input[1:]):
        for bound, limit in zip(("Max", "Min"), node.input[1:], strict=False):
            x = graph.add(bound, x, limit) if limit else graph.add("Identity", x)
        return [x]
    if kind == "Gelu":
        if attributes.get("approximate") == b"tanh":
            cubic = graph.add("Mul", graph.add("Mul", x, x), graph.add("Mul", x, number(0.044715)))
            curve = graph.add("Tanh", graph.add("Mul", graph.add("Add", x, cubic), number(math.sqrt(2 / math.pi))))
        else:
            curve = graph.add("Erf", graph.add("Mul", x, number(math.sqrt(0.5))))
        return [graph.add("Mul", graph.add("Mul", x, number(0.5)), graph.add("Add", curve, number(1)))]
    if kind == "Mish":
        return [graph.add("Mul", x, graph.add("Tanh", graph.add("Softplus", x)))]
    if kind == "GlobalMaxPool":
        return [graph.add("ReduceMax", x, axes=[2, 3])]
    if attributes.get("auto_pad", b"").startswith(b"SAME") and kind != "ConvTranspose":
        attributes["pads"] = _same_padding(graph, node)
        del attributes["auto_pad"]
        return [graph.add(kind, *node.input, **attributes)]
    return None


def _same_padding(graph: Rewriter, node: NodeProto) -> list[int]:
    attributes, values = attributes_of(node), (*graph.model.graph.input, *graph.model.graph.value_info)
    shape = next(each.type.tensor_type.shape for each in values if each.name == node.input[0])
    kernel = attributes.get("kernel_shape") or graph.weights[node.input[1]].dims[2:]
    strides, dilations = (attributes.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    totals = []
    for side, width, stride, dilation in zip(shape.dim[2:], kernel, strides, dilations, strict=True):
        if stride > 1 and not side.dim_value:
            raise NotImplementedError("strided SAME padding needs a fixed image size")
        totals.append(max(0, (width - 1) * dilation + 1 - (side.dim_value % stride or stride)))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if attributes["auto_pad"] == b"SAME_UPPER" else more + less
