"""From protocol buffers to `Graph`s. This finds what is damaged, and all that hal lacks."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, defs, helper

from hal.base import dtypes
from hal.base.dtypes import DType
from hal.graph.node import Node
from hal.onnx.errors import ModelError, UnsupportedError, without_seed
from hal.onnx.graphs import Declared, Graph, Name, Op, aliases
from hal.onnx.site import Session
from hal.onnx.table import DRAWS, LIMITS, LOWERINGS, NEWEST_OPSET, OLDEST_OPSET
from hal.onnx.tensors import read_sparse, read_tensor
from hal.onnx.values import constant

_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype", "output_datatype"})
_NARROW = {"int4": dtypes.int8, "int2": dtypes.int8, "uint4": dtypes.uint8, "uint2": dtypes.uint8}


class _Scope(NamedTuple):
    names: ChainMap[str, Any]  # a Name, or None for an input that a function's caller left out
    opsets: Mapping[str, int]
    given: Mapping[str, AttributeProto]  # the attributes of the function that this is in
    callers: tuple[str, ...]


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(text: str) -> str:
    return "" if text == "ai.onnx" else text


class Parser:
    def __init__(self, model: onnx.ModelProto, path: Path | None, session: Session) -> None:
        self._path, self._session, self._missing = path, session, set[str]()
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.graph = self._graph(model.graph, _Scope(ChainMap(), _opsets(model.opset_import), {}, ()))
        self._functions = {}  # they would keep the whole message in memory
        self._refuse_missing()

    def _refuse_missing(self) -> None:
        missing, self._missing = self._missing, set()
        if missing:
            raise UnsupportedError(missing)

    def _graph(self, proto: onnx.GraphProto, outer: _Scope) -> Graph:
        scope = outer._replace(names=outer.names.new_child())
        own = scope.names.maps[0]
        for tensor in proto.initializer:
            own[tensor.name] = self._constant(Name(tensor.name), read_tensor(tensor, self._path))
        for sparse in proto.sparse_initializer:
            own[sparse.values.name] = self._constant(
                Name(sparse.values.name), read_sparse(sparse, self._path)
            )
        inputs = {own.setdefault(x.name, Name(x.name)): self._declared(x.type) for x in proto.input}
        if len(inputs) != len(proto.input):
            raise ModelError(f"the graph {proto.name!r} has two inputs of one name")
        ops = self._ops(proto.node, scope)
        outputs = [_find(x.name, scope, f"the graph {proto.name!r}") for x in proto.output]
        self._missing.update(f"{x.widened_from} tensors" for x in outputs if x.widened_from)
        ops, needed = _needed_for(outputs, ops)
        inside = {*own.values(), *(name for op in ops for name in op.outputs)}
        captured = [name for name in needed if name not in inside]
        return Graph(inputs, outputs, [self._declared(x.type) for x in proto.output], ops, captured)

    def _dtype(self, dtype: DType) -> DType | None:
        if dtype in dtypes.ALL and dtype.name in self._session.device.info.dtypes:
            return dtypes.as_dtype(dtype)
        name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype))
        self._missing.add(f"{name.lower()} tensors")
        return None

    def _element_type(self, code: int) -> DType | None:
        if code in helper.get_all_tensor_dtypes():
            return self._dtype(helper.tensor_dtype_to_np_dtype(code))
        if code:
            self._missing.add(f"tensors of element type {code}")
        return None

    def _constant(self, name: Name, array: NDArray[Any]) -> Name:
        if array.dtype.name in _NARROW:
            name.widened_from, array = array.dtype.name, array.astype(_NARROW[array.dtype.name])
        name.constant = None if self._dtype(array.dtype.newbyteorder("=")) is None else constant(array)
        return name

    def _declared(self, proto: onnx.TypeProto) -> Declared:
        match kind := proto.WhichOneof("value"):
            case "tensor_type":
                tensor = proto.tensor_type
                shape = tuple(
                    axis.dim_value
                    if axis.HasField("dim_value") and axis.dim_value >= 0
                    else axis.dim_param or None
                    for axis in tensor.shape.dim
                )
                return Declared(
                    self._element_type(tensor.elem_type), shape if tensor.HasField("shape") else None
                )
            case "optional_type":
                return self._declared(proto.optional_type.elem_type)._replace(is_optional=True)
            case "sequence_type":
                element = self._declared(proto.sequence_type.elem_type)
                if element.is_sequence or element.is_optional:
                    self._missing.add("nested sequences")
                return element._replace(is_sequence=True)
            case str():
                self._missing.add(f"{kind.removesuffix('_type')} values")
        return Declared()

    def _ops(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> list[Op]:
        for text in (text for node in nodes for text in node.output if text):
            if text in scope.names.maps[0]:
                raise ModelError(f"the value {text!r} is defined twice")
            scope.names[text] = Name(text)
        return _in_order([op for node in nodes for op in self._node(node, scope)])

    def _node(self, node: onnx.NodeProto, scope: _Scope) -> list[Op]:
        op = Op(node.op_type, 0, node.name, [], [scope.names[text] if text else None for text in node.output])
        op.inputs = [_find(text, scope, op) if text else None for text in node.input]
        given = {x.name: scope.given.get(x.ref_attr_name) if x.ref_attr_name else x for x in node.attribute}
        attributes = {name: x for name, x in given.items() if x is not None}
        domain = _domain(node.domain)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._inlined(function, op, attributes, scope)
        op.type = f"{domain}.{op.type}" if domain else op.type
        schema = self._schema(op, node.op_type, domain, scope)
        if schema is None:
            for x in attributes.values():  # its subgraphs may lack more
                if x.type == AttributeProto.GRAPH:
                    self._graph(x.g, scope)
            return []
        _check(op, attributes, schema)
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        op.version = schema.since_version
        op.attributes = {name: self._attribute(name, x, scope) for name, x in (defaults | attributes).items()}
        if op.type == "Constant":
            self._constant(op.outputs[0] or Name(""), _constant_value(op))
            return []
        if _has_body(schema):
            inputs, outputs = ([x.text if x else "" for x in names] for names in (op.inputs, op.outputs))
            call = helper.make_node(node.op_type, inputs, outputs)
            for name, x in (defaults | attributes).items():
                call.attribute.append(x)
                call.attribute[-1].name = name
            op.expand = partial(self._expanded, op, call, schema, scope.opsets)
        if op.type in LIMITS and (limit := LIMITS[op.type](op.attributes)):
            self._missing.add(f"{op.type} with {limit}")
        if op.type in DRAWS and self._session.seeds is None:
            self._missing.add(without_seed(op.type))
        if op.type != "DequantizeLinear":
            self._missing.update(f"{x.widened_from} in {op.type}" for x in op.inputs if x and x.widened_from)
        return [op]

    def _schema(self, op: Op, kind: str, domain: str, scope: _Scope) -> defs.OpSchema | None:
        if domain not in scope.opsets:
            raise ModelError(
                f"the model has a {op}, but imports no opset of the domain {domain or 'ai.onnx'!r}"
            )
        opset = scope.opsets[domain]
        if not (isinstance(kind, str) and isinstance(domain, str) and defs.has(kind, domain)):
            self._missing.add(str(op.type))
            return None
        if not domain and opset > defs.onnx_opset_version():
            self._missing.add(
                f"opset {opset} (the installed onnx package ends at {defs.onnx_opset_version()})"
            )
            opset = defs.onnx_opset_version()
        if not 0 < opset < 2**31 or not defs.has(kind, opset, domain):
            raise ModelError(f"the model has a {op}, but opset {opset} has no such operator")
        schema = defs.get_schema(kind, opset, domain)
        if op.type in LOWERINGS or op.type == "Constant":
            oldest = defs.get_schema(kind, max(opset, OLDEST_OPSET.get(kind, 7)), domain).since_version
            if kind != "Constant" and not oldest <= schema.since_version <= NEWEST_OPSET:
                self._missing.add(f"{kind} of opset {opset}")
        elif not _has_body(schema):
            self._missing.add(op.type)
            return None
        return schema

    def _attribute(self, name: str, proto: AttributeProto, scope: _Scope) -> Any:
        value = helper.get_attribute_value(proto)
        match proto.type:
            case AttributeProto.GRAPH:
                return self._graph(value, scope)
            case AttributeProto.TENSOR:
                return read_tensor(value, self._path)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse(value, self._path)
            case AttributeProto.TYPE_PROTO:
                return self._declared(value)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.INT if name in _TYPE_ATTRIBUTES:
                return self._element_type(value)
        return value

    def _inlined(
        self,
        function: onnx.FunctionProto,
        op: Op,
        attributes: Mapping[str, AttributeProto],
        outer: _Scope,
    ) -> list[Op]:
        title = f"{function.domain}.{function.name}:{function.overload}"
        if title in outer.callers:
            raise ModelError(f"the function {function.name!r} calls itself")
        if len(op.inputs) > len(function.input) or len(op.outputs) > len(function.output):
            raise ModelError(f"the {op} has more inputs or outputs than its function")
        names = ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, op.inputs)))
        given = {x.name: x for x in function.attribute_proto} | dict(attributes)
        scope = _Scope(
            names, {**outer.opsets, **_opsets(function.opset_import)}, given, (*outer.callers, title)
        )
        ops = self._ops(function.node, scope)
        results = [
            _find(text, scope, op) if name else None for text, name in zip(function.output, op.outputs)
        ]
        return ops + aliases(op.outputs, results)

    def _expanded(
        self, op: Op, call: onnx.NodeProto, schema: Any, opsets: Mapping[str, int], operands: Sequence[Any]
    ) -> list[Op]:
        """The body that the standard gives for an operator, which may depend on its operands' types."""
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((n for n in versions if n <= opsets[schema.domain]), default=min(versions))
        if schema.function_opset_versions:
            body = schema.get_function_with_opset_version(version)
        else:
            types = [_type_proto(x).SerializeToString() for x in operands]
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), types
                )
            except onnx.shape_inference.InferenceError as error:
                raise ValueError(str(error)) from error
        if not body:
            raise ValueError("its attributes and the types of its inputs don't fit together")
        function, scope = onnx.FunctionProto.FromString(body), _Scope(ChainMap(), opsets, {}, ())
        ops = self._inlined(function, op, {x.name: x for x in call.attribute}, scope)
        self._refuse_missing()
        for inner in ops:
            inner.name = f"{inner.type} within {op.type} {op.name}".strip()
        return _needed_for(filter(None, op.outputs), ops)[0]


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _type_proto(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Node):
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else None for n in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _find(text: str, scope: _Scope, user: object) -> Any:
    if text not in scope.names:
        raise ModelError(f"{user} uses the value {text!r}, which nothing defines")
    return scope.names[text]


def _check(op: Op, attributes: Mapping[str, AttributeProto], schema: Any) -> None:
    for what, count, least, most in (
        ("inputs", len(op.inputs), schema.min_input, schema.max_input),
        ("outputs", len(op.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise ModelError(f"the {op} can't have {count} {what}")
    for name, formal in zip(op.inputs, schema.inputs):
        if name is None and formal.option.name == "Single":
            raise ModelError(f"the {op} lacks its input {formal.name!r}")
    known = schema.attributes
    for text, attribute in attributes.items():
        if text not in known or attribute.type != known[text].type.value:
            raise ModelError(f"the {op} has an attribute {text!r} that is unknown, or of the wrong type")
    for text in known.keys() - attributes.keys():
        if known[text].required:
            raise ModelError(f"the {op} lacks its attribute {text!r}")


def _constant_value(op: Op) -> NDArray[Any]:
    if len(op.attributes) != 1:
        raise ModelError(f"the {op} must have exactly one value")
    ((kind, value),) = op.attributes.items()
    dtype = {"value_float": np.float32, "value_int": np.int64, "value_string": object}.get(kind.rstrip("s"))
    return np.asarray(value, dtype)


def _in_order(ops: list[Op]) -> list[Op]:
    """ONNX asks for sorted nodes, but converters are known to append theirs at the end."""
    makers = {name: i for i, op in enumerate(ops) for name in op.outputs}
    before = {i: [makers[name] for name in op.needs if name in makers] for i, op in enumerate(ops)}
    if all(j < i for i, earlier in before.items() for j in earlier):
        return ops
    try:
        return [ops[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f"the {ops[error.args[1][0]]} depends on its own result") from None


def _needed_for(outputs: Iterable[Name], ops: list[Op]) -> tuple[list[Op], list[Name]]:
    """The operators and the values that `outputs` depend on."""
    needed, kept = dict.fromkeys(outputs), []
    for op in reversed(ops):
        if any(name in needed for name in op.outputs):
            needed.update(dict.fromkeys(op.needs))
            kept.append(op)
    return kept[::-1], list(needed)
