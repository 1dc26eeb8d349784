"""Rewriting an ONNX graph within the operators and types that TensorRT 10 documents, without changing its results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

# Of the operators that it takes, those that image networks use. Only the first group takes integers.
_ANY_NUMBERS = """Abs Add And ArgMax Cast CastLike Concat Constant ConstantOfShape DepthToSpace Div Equal Expand Flatten
Gather GatherElements GatherND Greater GreaterOrEqual Identity IsNaN Less LessOrEqual Max Min Mod Mul Neg Not Or Pad Pow
Range ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape ScatterElements ScatterND Shape Sign
Size Slice SpaceToDepth Split Squeeze Sub Tile Transpose Unsqueeze Where"""
_FLOATS = """AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos Einsum Elu Erf Exp Floor Gemm
GlobalAveragePool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log
LogSoftmax MatMul MaxPool Mish PRelu Reciprocal Resize Round Selu Sigmoid Sin Softmax Softplus Sqrt Tanh"""
_TYPES = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL


class _Builder:
    """Adds nodes to a graph. An input is a value's name, or numbers for a constant."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        self.nodes.append(helper.make_node(operator, names, [out := out or f"trt_{len(self.nodes)}"], **attributes))
        return out

    def _constant(self, value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        self.graph.initializer.append(numpy_helper.from_array(array, name := f"trt_c{len(self.graph.initializer)}"))
        return name


def rewrite(model: onnx.ModelProto) -> None:
    """In place. 16-bit pixels go in and come out as float32, with the same values."""
    graph, types = model.graph, _types(model)
    add, source, result = _Builder(graph), graph.input[0], graph.output[0]
    # uint8 is only for a cast from or to floats at either end, and uint16 is unknown.
    pixels = add("Cast", source.name, to=TensorProto.FLOAT)
    for node in graph.node:
        node.input[:] = [pixels if name == source.name else name for name in node.input]
        settings = _attributes(node)
        if node.op_type == "Resize" and settings.get("antialias") and len(node.input) == 4:
            _resize_by_products(add, node, settings["mode"] == b"cubic")
        elif node.op_type == "Clip" and types.get(node.output[0]) == TensorProto.INT64:
            value, low, high = [*node.input, "", ""][:3]
            value = add("Max", value, low) if low else value
            add("Min", value, high or value, out=node.output[0])
        elif node.op_type == "Cast" and node.output[0] == result.name:
            to = TensorProto.FLOAT if settings["to"] == TensorProto.UINT16 else settings["to"]
            add("Cast", add("Cast", node.input[0], to=TensorProto.FLOAT), to=to, out=result.name)
        else:
            add.nodes.append(node)
    del graph.node[:]
    graph.node.extend(add.nodes)
    for end in source, result:
        if end.type.tensor_type.elem_type == TensorProto.UINT16:
            end.type.tensor_type.elem_type = TensorProto.FLOAT


def _resize_by_products(add: _Builder, node: NodeProto, cubic: bool) -> None:
    """Antialiased resizing of NCHW floats: a matrix of filter weights on each side, made from the sizes at hand."""
    x, wanted = node.input[0], node.input[3]
    rows, columns = (
        _filter_weights(add, add("Gather", add("Shape", x), axis), add("Gather", wanted, axis), cubic)
        for axis in (2, 3)
    )
    add("MatMul", rows, add("MatMul", x, add("Transpose", columns, perm=[1, 0])), out=node.output[0])


def _filter_weights(add: _Builder, old: str, new: str, cubic: bool) -> str:
    def floats(value: str) -> str:
        return add("Cast", value, to=TensorProto.FLOAT)

    scale = add("Div", floats(old), floats(new))
    given, made = (add("Add", floats(add("Range", 0, count, 1)), 0.5) for count in (old, new))
    gaps = add("Abs", add("Sub", add("Unsqueeze", add("Mul", made, scale), [1]), given))
    gaps = add("Div", gaps, add("Max", scale, 1.0))
    weights = add("Relu", add("Sub", 1.0, gaps))
    if cubic:  # Keys' kernel with a = -0.5, as a sum of truncated powers
        outer, near = add("Relu", add("Sub", 2.0, gaps)), add("Sub", 1.0, gaps)
        inner = add("Mul", add("Mul", weights, weights), add("Sub", add("Mul", near, -2.0), -1.0))
        weights = add("Add", add("Mul", add("Mul", outer, outer), add("Mul", near, 0.5)), inner)
    return add("Div", weights, add("ReduceSum", weights, [1]))


def objections(model: onnx.ModelProto) -> Iterator[str]:
    """What in a graph TensorRT's list of operators does not cover."""
    types, any_numbers, floats = _types(model), _ANY_NUMBERS.split(), _FLOATS.split()
    ends = model.graph.input[0].name, model.graph.output[0].name
    for node in model.graph.node:
        operator, settings = node.op_type, _attributes(node)
        used = {name: types.get(name, TensorProto.FLOAT) for name in (*node.input, *node.output)}
        for name, kind in used.items():
            at_an_end = kind == TensorProto.UINT8 and operator == "Cast" and name in ends
            if kind not in _TYPES and not (at_an_end and TensorProto.FLOAT in used.values()):
                yield f"{operator} on {TensorProto.DataType.Name(kind).lower()}"
        if operator not in any_numbers and (operator not in floats or used[node.output[0]] != TensorProto.FLOAT):
            yield operator
        if operator == "Resize" and (settings.get("antialias") or settings.get("mode") == b"cubic"):
            yield "antialiased or cubic Resize"


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def _types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
    return values | {one.name: one.data_type for one in graph.initializer}
