"""Works out the arithmetic expressions in the observation, exactly."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

SPAN = re.compile(r"[-(\d][-+*/^()\d. ]*[\d)]")
DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def value_of(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant():
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return value_of(node.operand, text) * (-1 if isinstance(node.op, ast.USub) else 1)
        case ast.BinOp(op=ast.Pow()):
            base, power = value_of(node.left, text), value_of(node.right, text)
            if power.denominator == 1 and len(str(base)) * abs(power) <= 1000:
                return base**power.numerator
        case ast.BinOp() if type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](value_of(node.left, text), value_of(node.right, text))
    raise ValueError("not arithmetic")


def work_out(expression: str) -> str | None:
    text = expression.replace("^", "**")
    try:
        tree = ast.parse(text, mode="eval").body
        if not any(isinstance(node, ast.BinOp) for node in ast.walk(tree)):
            return None
        value = value_of(tree, text)
        if value.denominator == 1:
            return f"{expression} = {value}"
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None
    return f"{expression} = {Context(prec=28).divide(Decimal(value.numerator), Decimal(value.denominator)):f}"


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    text = inputs["observation"]["text"].replace("\u00d7", "*").replace("\u00f7", "/")
    results = []
    for span in SPAN.finditer(text):
        before, after = text[max(span.start() - 1, 0) : span.start()], text[span.end() : span.end() + 4]
        # Part of a formula with unknowns, or a date, is not a sum to work out.
        partial = before.isalpha() or after[:1].isalpha() or after.lstrip()[:1] in ("+", "-", "*", "/", "^")
        if not partial and not DATE.fullmatch(span[0]) and (result := work_out(span[0])):
            results.append(result)
    return "; ".join(results[-inputs["parameters"]["most"] :]) or None, None
