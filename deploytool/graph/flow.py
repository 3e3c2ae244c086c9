"""A model's data flow as one flat list, with the bodies of `If`, `Loop` and functions laid out in place."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from deploytool.errors import InputError
from deploytool.graph.builder import DOMAIN
from deploytool.graph.load import describe
from deploytool.graph.order import node_order
from deploytool.spec.tensors import Shape

MOST_STEPS = 1_000_000
DEEPEST_NESTING = 64
KEEPS_VALUES = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "DequantizeLinear", "QuantizeLinear"}
PICKS_VALUES = {"Slice", "Split", "Gather", "GatherND", "GatherElements", "Compress"}
JOINS_VALUES = {"Concat", "QLinearConcat", "If"}
MOVES_VALUES = {*KEEPS_VALUES, *PICKS_VALUES, *JOINS_VALUES, "Transpose", "Flatten", "Expand", "Tile"}
QUANTISED = {"DequantizeLinear", "QLinearConv", "ConvInteger", "QLinearMatMul", "MatMulInteger"}
HAS_WEIGHTS = {
    "Conv",
    "ConvTranspose",
    "ConvInteger",
    "QLinearConv",
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "QLinearMatMul",
}

Names = MutableMapping[str, str]  # a name in its own scope, to the name that is unique in the flow


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    inside: tuple[str, ...] = ()  # the enclosing operators and functions, outermost first
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    name: str = ""
    domain: str = ""

    @property
    def location(self) -> str:
        """What to search for in a graph viewer. A node need not have a name, but its outputs do."""
        return self.name or next(map(own_name, self.outputs), self.op)

    @property
    def moved(self) -> tuple[str, ...]:
        """The inputs whose values come out again as they are."""
        if self.op not in MOVES_VALUES:
            return ()
        return self.inputs if self.op in JOINS_VALUES else self.inputs[:1]

    def input(self, index: int) -> str:
        """Empty for an optional input that is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str) -> Any:
        return onnx.helper.get_attribute_value(self.attributes[name]) if name in self.attributes else None


def own_name(name: str) -> str:
    """A flow's tensor as the model names it."""
    return name.rpartition("#")[0] or name


def as_written(number: np.number[Any]) -> float:
    """Through text, so that float32 0.45 is 0.45 and not 0.44999998."""
    return float(str(number)) if number.dtype.kind == "f" else float(number)


class Flow:
    def __init__(self, model: onnx.ModelProto, ours_too: bool = False) -> None:
        """With `ours_too`, deploytool's own functions are laid out like any other."""
        self.model, self._ours_too = model, ours_too
        self.steps: list[Step] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._declared: dict[str, onnx.ValueInfoProto] = {}
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        names = {value.name: value.name for value in model.graph.input}
        self._add_graph(model.graph, names, (), {})
        self.inputs = {value.name for value in model.graph.input if names[value.name] == value.name}
        self.outputs = {value.name: names.get(value.name, value.name) for value in model.graph.output}
        self._producers = {name: step for step in self.steps for name in step.outputs}

    def upstream(self, tensors: Iterable[str], stop: Callable[[Step], bool] = lambda _: False) -> list[Step]:
        """The steps whose values reach the tensors, back to and including those where `stop` holds."""
        return self._back(tensors, lambda step: () if stop(step) else step.inputs)

    def downstream(
        self, tensors: Iterable[str], stop: Callable[[Step], bool] = lambda _: False
    ) -> list[Step]:
        """The steps that the tensors' values reach, up to and including those where `stop` holds."""
        return _walk(
            tensors, lambda name: self._users.get(name, ()), lambda step: () if stop(step) else step.outputs
        )

    def producer(self, tensor: str) -> Step | None:
        return self._producers.get(tensor) if tensor else None

    def origins(self, tensor: str, stop: Callable[[Step], bool] = lambda _: False) -> list[Step]:
        """The steps that computed the tensor's values, or moved them and are ones where `stop` holds."""
        steps = self._back([tensor], lambda step: () if stop(step) else step.moved)
        return [step for step in steps if not step.moved or stop(step)]

    def lineage(self, tensor: str, onward: Callable[[Step], Iterable[str]]) -> set[str]:
        """The tensor, and those that it comes from by the inputs that `onward` gives."""
        return {tensor, *(name for step in self._back([tensor], onward) for name in onward(step))} - {""}

    def depends_on_input(self, tensors: Iterable[str], apart_from: Container[str] = ()) -> bool:
        """Whether an input's values reach the tensors by a way that avoids those in `apart_from`."""
        ends = [name for name in tensors if name not in apart_from]
        steps = self._back(ends, lambda step: (name for name in step.inputs if name not in apart_from))
        return not self.inputs.isdisjoint([*ends, *(name for step in steps for name in step.inputs)])

    def after_the_network(self, tensors: Iterable[str]) -> list[Step]:
        """The steps from the last learned layers, which are included, to the tensors."""
        return self.upstream(tensors, stop=self.is_learned)

    def is_learned(self, step: Step) -> bool:
        if step.op not in HAS_WEIGHTS:
            return False
        # A vector of weights is arithmetic: the expectation over distance bins, or a sum.
        weights = filter(None, map(self.constant, step.inputs))
        return any(sum(size > 1 for size in tensor.dims) > 1 for tensor in weights)

    def learned_outputs(self) -> set[str]:
        """As the model names them, for the layers that are in no function or other body."""
        layers = (
            step
            for step in self.steps
            if not step.inside and self.is_learned(step) and not self._converts_boxes(step)
        )
        return {own_name(name) for step in layers for name in step.outputs}

    def _converts_boxes(self, step: Step) -> bool:
        """Some exporters get corners from centres and sizes with a 4 by 4 matrix."""
        return step.op == "MatMul" and any(
            list(tensor.dims) == [4, 4] for tensor in filter(None, map(self.constant, step.inputs))
        )

    def is_quantised(self) -> bool:
        return any(step.op in QUANTISED for step in self.steps)

    def scalar(self, name: str) -> float | None:
        tensor = self.constant(name)
        if tensor is None or np.prod(tensor.dims) != 1 or tensor.data_type == onnx.TensorProto.STRING:
            return None
        return as_written(onnx.numpy_helper.to_array(tensor).ravel()[0])

    def shape(self, name: str) -> Shape:
        """Empty unless the model declares it."""
        return describe([self._declared[name]])[0].shape if name in self._declared else ()

    def dtype(self, name: str) -> str:
        return describe([self._declared[name]])[0].dtype if name in self._declared else "unknown"

    @cached_property
    def _users(self) -> Mapping[str, Sequence[Step]]:
        users = defaultdict(list)
        for step in self.steps:
            for name in filter(None, step.inputs):
                users[name].append(step)
        return users

    def _back(self, tensors: Iterable[str], onward: Callable[[Step], Iterable[str]]) -> list[Step]:
        return _walk(
            tensors, lambda name: [self._producers[name]] if name and name in self._producers else [], onward
        )

    def constant(self, name: str) -> onnx.TensorProto | None:
        for _ in range(DEEPEST_NESTING):
            step = self._producers.get(name)
            if step is None or step.op not in KEEPS_VALUES or not step.inputs:
                break
            name = step.inputs[0]
        return self.constants.get(name)

    def _define(self, name: str, names: Names) -> str:
        if name:
            names[name] = f"{name}#{len(self.steps)}"
        return names.get(name, "")

    def _add_graph(
        self,
        graph: onnx.GraphProto,
        names: Names,
        inside: tuple[str, ...],
        bound: Mapping[str, onnx.AttributeProto],
    ) -> None:
        for tensor in graph.initializer:
            self.constants[self._define(tensor.name, names)] = tensor
        for index in node_order(graph):
            self._add_node(graph.node[index], names, inside, bound)
        for value in (*graph.input, *graph.output, *graph.value_info):
            self._declared[names.get(value.name, value.name)] = value

    def _add_node(
        self,
        node: onnx.NodeProto,
        names: Names,
        inside: tuple[str, ...],
        bound: Mapping[str, onnx.AttributeProto],
    ) -> None:
        if len(self.steps) > MOST_STEPS or len(inside) > DEEPEST_NESTING:
            raise InputError(
                f"the graph has over {MOST_STEPS} nodes, or nests them over {DEEPEST_NESTING} deep",
                hint="export the model again",
            )
        inputs = tuple(names.get(name, name) for name in node.input)
        attributes = {
            each.name: bound[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in bound
        }
        bodies = [each.g for each in attributes.values() if each.type == onnx.AttributeProto.GRAPH]
        # Our own functions stand for one operator each, so they stay one step.
        if (self._ours_too or node.domain != DOMAIN) and (
            function := self._functions.get((node.domain, node.op_type, node.overload))
        ):
            local = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
            arguments = {each.name: each for each in function.attribute_proto} | attributes
            for inner in function.node:
                self._add_node(inner, local, (*inside, f"function {function.name}"), arguments)
            self._link("Identity", [[local.get(name, "") for name in function.output]], node.output, names)
        elif bodies:
            results = [self._add_body(body, inputs, names, (*inside, node.op_type), bound) for body in bodies]
            # If, Loop and Scan all line their body's outputs up with their own from the right.
            self._link(node.op_type, [each[-len(node.output) :] for each in results], node.output, names)
        else:
            outputs = tuple(self._define(name, names) for name in node.output)
            self.steps.append(Step(node.op_type, inputs, outputs, inside, attributes, node.name, node.domain))
            if node.op_type == "Constant":
                self._add_constant(self.steps[-1])

    def _add_body(
        self,
        body: onnx.GraphProto,
        inputs: Sequence[str],
        names: Names,
        inside: tuple[str, ...],
        bound: Mapping[str, onnx.AttributeProto],
    ) -> list[str]:
        local = ChainMap[str, str]({}, names)
        self._link(inside[-1], [inputs[-len(body.input) :]], [value.name for value in body.input], local)
        self._add_graph(body, local, inside, bound)
        return [local.get(value.name, "") for value in body.output]

    def _link(
        self, op: str, alternatives: Sequence[Sequence[str]], targets: Sequence[str], names: Names
    ) -> None:
        for target, *sources in zip(targets, *alternatives, strict=False):
            self.steps.append(Step(op, tuple(sources), (self._define(target, names),)))

    def _add_constant(self, step: Step) -> None:
        for name in step.attributes.keys() & {
            "value",
            "value_float",
            "value_floats",
            "value_int",
            "value_ints",
        }:
            value = step.attribute(name)
            if name != "value":
                value = onnx.numpy_helper.from_array(
                    np.array(value, np.float32 if "float" in name else np.int64)
                )
            self.constants[step.outputs[0]] = value


def _walk(
    tensors: Iterable[str], steps_at: Callable[[str], Iterable[Step]], onward: Callable[[Step], Iterable[str]]
) -> list[Step]:
    """Values do not pass through a `Shape`."""
    found: dict[Step, None] = {}
    pending = list(tensors)
    while pending:
        for step in steps_at(pending.pop()):
            if step not in found and step.op != "Shape":
                found[step] = None
                pending.extend(onward(step))
    return list(found)
