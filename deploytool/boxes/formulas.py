"""Working out a formula of a head's description."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deploytool.boxes.arrays import Operations, Tensor
from deploytool.spec.formula import parse

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@dataclass(frozen=True)
class Scope:
    ops: Operations
    variables: Mapping[str, Tensor]
    logits: bool  # whether the head's scores are, which `squash` goes by
    angle: Tensor | None = None

    def evaluate(self, formula: str, **variables: Tensor) -> Tensor:
        return replace(self, variables={**self.variables, **variables})._value(parse(formula))

    def _value(self, node: ast.expr) -> Tensor:
        match node:
            case ast.Constant(int(number) | float(number)):
                return self.ops.constant(number, np.float32)
            case ast.Name("pi"):
                return self.ops.constant(math.pi, np.float32)
            case ast.Name(name):
                return self.variables[name]
            case ast.UnaryOp(_, operand):
                return -self._value(operand)
            case ast.BinOp(left, ast.Pow(), right):
                return self.ops.elementwise("Pow", self._value(left), self._value(right))
            case ast.BinOp(left, sign, right):
                return ARITHMETIC[type(sign)](self._value(left), self._value(right))
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, *map(self._value, arguments))
        raise AssertionError(ast.dump(node))

    def _call(self, name: str, value: Tensor, *others: Tensor) -> Tensor:
        ops = self.ops
        if name == "squash":
            return ops.elementwise("Sigmoid", value) if self.logits else value
        if name == "turn":
            x, y = ops.split(value + ops.constant(np.zeros((1, 2, 1)), np.float32), [1, 1], 1)
            cos, sin = ops.elementwise("Cos", self.angle), ops.elementwise("Sin", self.angle)
            return ops.concat([x * cos - y * sin, x * sin + y * cos], 1)
        return ops.elementwise(name.capitalize(), value, *others)
