"""Arithmetic on text from a model: exact where it can be, and with nothing that can run long."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_LONGEST, _MOST_BITS = 1000, 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "min": min, "max": max}
_FUNCTIONS |= {
    name: getattr(math, name) for name in "sqrt exp log log10 sin cos tan floor ceil".split()
}
_NAMES = "|".join([*_FUNCTIONS, "pi", "e"])
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-"})


def calculator(expression: str) -> str:
    """Work out an arithmetic expression."""
    value = evaluate(expression)
    if value.denominator == 1:
        return str(value)
    try:
        return f"{float(value):.12g}"
    except OverflowError:
        raise ValueError("the result is too large") from None


def evaluate(expression: str) -> Fraction:
    """Raises `ValueError` for anything but numbers, operators and a few functions."""
    if len(expression) > _LONGEST:
        raise ValueError(f"the expression is longer than {_LONGEST} characters")
    text = expression.translate(_SPELLINGS).strip()
    # Only numbers, signs and known names reach Python's parser, which may warn of other text.
    if not re.fullmatch(rf"(?:[0-9\s.,+\-*/%()]|(?<=\d)[eE](?=[-+\d])|\b(?:{_NAMES})\b)++", text):
        raise ValueError("that is not an arithmetic expression")
    try:
        return _value(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("the result is too large") from None
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("that is not an arithmetic expression") from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            result = Fraction(str(number))
        case ast.Name(id="pi" | "e" as name):
            result = getattr(math, name)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and _bits(a) * abs(b) > _MOST_BITS * 2:
                raise OverflowError
            result = _OPERATORS[type(op)](a, b)
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise TypeError
    if _bits(exact := Fraction(result)) > _MOST_BITS:
        raise OverflowError
    return exact


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
