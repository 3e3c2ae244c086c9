"""The arithmetic in a head's description. It is parsed into a tree of known parts, and never executed."""

import ast
import math
from functools import lru_cache

LONGEST = 200
FUNCTIONS = {"exp": 1, "sigmoid": 1, "tanh": 1, "sqrt": 1, "squash": 1, "turn": 1, "min": 2, "max": 2}
OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
GRID_NAMES = frozenset({"cell", "cells", "stride", "anchor"})


@lru_cache(maxsize=256)
def parse(text: str) -> ast.expr:
    try:
        if len(text) > LONGEST:
            raise ValueError(f"should have at most {LONGEST} characters")
        return ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("should be a formula such as (t + cell) * stride") from None


def names_in(text: str) -> set[str]:
    """Its variables and functions."""
    return {node.id for node in ast.walk(parse(text)) if isinstance(node, ast.Name)}


def checked(text: str, variables: frozenset[str]) -> str:
    _check(parse(text), variables)
    if names_in(text).isdisjoint({"t", "other"}):
        raise ValueError("should use t, the model's own values")
    return text


def _check(node: ast.expr, variables: frozenset[str]) -> None:
    operands: list[ast.expr]
    match node:
        case ast.Constant(int(number) | float(number)) if abs(number) < 1e9 and math.isfinite(number):
            operands = []
        case ast.Name(name) if name in variables or name == "pi":
            operands = []
        case ast.UnaryOp(ast.USub(), operand):
            operands = [operand]
        case ast.BinOp(left, operator, right) if isinstance(operator, OPERATORS):
            operands = [left, right]
        case ast.Call(ast.Name(name), operands, []) if FUNCTIONS.get(name) == len(operands):
            pass
        case _:
            known = ", ".join([*sorted(variables), "pi", *(f"{name}()" for name in FUNCTIONS)])
            raise ValueError(f"cannot hold {ast.unparse(node)}; it knows + - * / ^, {known}")
    for operand in operands:
        _check(operand, variables)
