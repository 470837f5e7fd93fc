"""Running ONNX graphs, and the edits that other modules build on."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

_SILENT = 4  # errors are raised as well as logged
_KEEPING_ORDER = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze")


def session_of(content: bytes, options: Any = None) -> Any:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _SILENT
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores between calls
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def scores_of(session: Any, inputs: Tensor) -> Tensor:
    try:
        return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: inputs.cpu().numpy()})[0])
    except Exception as error:  # its errors share no narrower class
        raise RuntimeError(" ".join(str(error).split())) from None


def folded(model: ModelProto) -> ModelProto:
    """The graph with all that does not depend on the image computed, quantised weights among it."""
    options, weights = onnxruntime.SessionOptions(), {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]  # an input is never a constant
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "folded.onnx")
        session_of(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def _maker(model: ModelProto, name: str) -> NodeProto | None:
    """The node that computes a value, before any that only change its form."""
    makers = {output: node for node in model.graph.node for output in node.output}
    node = makers.get(name)
    while node is not None and node.op_type in _KEEPING_ORDER and node.input[0] in makers:
        node = makers[node.input[0]]
    return node


def is_sorted(model: ModelProto, name: str) -> bool:
    """Whether a value is in the order of rank, in which its first column always wins."""
    return (node := _maker(model, name)) is not None and node.op_type == "TopK"


def ranked_scores(model: ModelProto) -> str | None:
    """The name of the scores in a graph that returns only their ranking: the best classes, or those classes' scores."""
    nodes = [node for each in model.graph.output if (node := _maker(model, each.name))]
    ranked = {node.input[0] for node in nodes if node.op_type in ("TopK", "ArgMax")}
    only = all(node.op_type in ("TopK", "ArgMax", "ReduceMax") for node in nodes)
    return ranked.pop() if only and len(ranked) == 1 else None


def final_squash(model: ModelProto) -> tuple[str | None, str]:
    """The "Softmax" or "Sigmoid" that the graph ends in and the name of its input, or None and that of the output."""
    node = _maker(model, output := model.graph.output[0].name)
    kind = node.op_type.removeprefix("QLinear") if node else ""
    return (kind, node.input[0]) if node and kind in ("Softmax", "Sigmoid") else (None, output)


def with_output(model: ModelProto, name: str) -> ModelProto:
    """The graph cut down to what the value `name` needs."""
    needed, nodes = {name}, []
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            needed.update(node.input)
            nodes.append(node)
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(reversed(nodes))
    model.graph.output.append(helper.make_empty_tensor_value_info(name))
    return model


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Rewriter:
    """Replaces nodes of a graph, in place, with the nodes that a rule adds."""

    def __init__(self, model: ModelProto) -> None:
        self.model, self.nodes, self.stem = model, list[NodeProto](), ""
        self.weights = {each.name: each for each in model.graph.initializer}

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.weights[name])

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        name = f"{self.stem}/constant{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.stem}/{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def apply(self, rule: Callable[["Rewriter", NodeProto], list[str] | None]) -> ModelProto:
        """`rule` returns the values that stand for a node's outputs, each made by a node it added, or None."""
        for node in self.model.graph.node:
            self.stem, start = node.output[0], len(self.nodes)
            if (outputs := rule(self, node)) is None:
                self.nodes.append(node)
                continue
            renamed = dict(zip(outputs, node.output, strict=True))
            for added in self.nodes[start:]:
                added.output[0] = renamed.get(added.output[0], added.output[0])
        del self.model.graph.node[:]
        self.model.graph.node.extend(self.nodes)
        return self.model
