"""A quantised or float16 ONNX graph as a float32 one, which clips where it does but never rounds."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from bandprobe.models.onnx_graphs import Rewriter, attributes_of

_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")


def rounds(model: ModelProto) -> bool:
    """Whether the graph computes more coarsely than in float32."""
    halves = any(each.data_type == TensorProto.FLOAT16 for each in model.graph.initializer)
    return halves or any(word in node.op_type for node in model.graph.node for word in ("QuantizeLinear", "QLinear"))


def without_halves(model: ModelProto) -> ModelProto:
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def without_integer_operators(model: ModelProto) -> ModelProto:
    """Each operator on integers becomes its float form, between a DequantizeLinear and a QuantizeLinear."""
    del model.graph.value_info[:]
    return Rewriter(model).apply(_float_operator)


def smoothed(model: ModelProto) -> ModelProto:
    """Quantised activations become floats in the same units. The weights must have been folded already."""
    del model.graph.value_info[:]
    if (images := model.graph.input[0].type.tensor_type).elem_type == TensorProto.UINT8:
        images.elem_type = TensorProto.FLOAT
    return Rewriter(model).apply(_smooth_operator)


def _float_operator(graph: Rewriter, node: NodeProto) -> list[str] | None:
    inputs, attributes = [*node.input, *[""] * 9], attributes_of(node)
    kind = "Gemm" if node.op_type == "QGemm" else node.op_type.removeprefix("QLinear")

    def real(first: int, axis: int | None = None) -> str:
        scale = graph.weights.get(inputs[first + 1])
        per_channel = {"axis": axis} if axis is not None and scale is not None and np.prod(scale.dims) > 1 else {}
        return graph.add("DequantizeLinear", *inputs[first : first + 3], **per_channel)

    def floats(name: str) -> str:
        return graph.add("Cast", name, to=TensorProto.FLOAT)

    def bias(name: str) -> list[str]:
        return [graph.add("Mul", floats(name), graph.add("Mul", inputs[1], inputs[4]))] if name else []

    def quantised(value: str, first: int) -> list[str]:
        return [graph.add("QuantizeLinear", value, *inputs[first : first + 2]) if inputs[first] else value]

    match kind:
        case "DynamicQuantizeLinear":
            return [graph.add("Identity", name) for name in (inputs[0], graph.constant(1), graph.constant(0))]
        case "ConvInteger" | "MatMulInteger":
            pairs = zip(inputs[:2], inputs[2:4], strict=True)
            centred = [graph.add("Sub", floats(each), floats(zero)) if zero else floats(each) for each, zero in pairs]
            return [graph.add(kind.removesuffix("Integer"), *centred, **attributes)]
        case _ if kind == node.op_type:
            return None
        case "Conv":
            return quantised(graph.add(kind, real(0), real(3, 0), *bias(inputs[8]), **attributes), 6)
        case "Gemm":
            weights, scaled = real(3, 0 if attributes.get("transB") else 1), attributes.get("alpha", 1.0)
            return quantised(graph.add(kind, real(0), weights, *bias(inputs[6]), **attributes, beta=scaled), 7)
        case "MatMul" | "Add" | "Mul":
            return quantised(graph.add(kind, real(0), real(3, -1)), 6)
        case "Concat":
            return quantised(graph.add(kind, *map(real, range(2, len(node.input), 3)), **attributes), 0)
        case _ if kind in _UNARY and not attributes.pop("channels_last", 0):
            attributes.pop("opset", None)
            return quantised(graph.add(kind, real(0), **attributes), 3)
    return None


def _smooth_operator(graph: Rewriter, node: NodeProto) -> list[str] | None:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    source, scale = node.input[0], graph.value(node.input[1])
    zero = graph.value(node.input[2]) if len(node.input) > 2 and node.input[2] else np.zeros((), np.uint8)
    if scale.size > 1:
        raise NotImplementedError("activations are quantised per channel")
    step, centre = graph.constant(scale.item()), graph.constant(zero.item())
    if node.op_type == "DequantizeLinear":
        return [graph.add("Mul", graph.add("Sub", source, centre), step)]
    levels, limits = graph.add("Add", graph.add("Div", source, step), centre), np.iinfo(zero.dtype)
    return [graph.add("Clip", levels, graph.constant(limits.min), graph.constant(limits.max))]
