"""Evaluates an expression with the CEL library, and makes up for two of its habits.

The library counts the bytes of a string, so each size() is rewritten to count code points.

It also refuses `100 * 0.9`, but a rule's author cannot know whether a producer writes 100 or 100.0. An
expression that fails is therefore tried again with its arithmetic done in Python. One that the
library can evaluate as written never gets that far, and so keeps CEL's own meaning.
"""

import logging
import math
import operator
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from statelog_processors.rules.cel.syntax import Node, mistake, parse
from statelog_schemas.errors import InvalidInput

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
}
_NUMBERS = (int, float)
# Besides numbers, these can be added and perhaps subtracted.
_ADDABLE = {
    *((each, each) for each in (str, bytes, list, timedelta, datetime)),
    (datetime, timedelta),
    (timedelta, datetime),
}
# How to try out the literal that such a call takes last, and what it should look like.
_LITERALS = {
    "matches": ("''.matches({})", "a regular expression without look-around or backreferences"),
    "duration": ("duration({})", "a duration in h, m, s or ms, such as '36h' or '1m30s'"),
    "timestamp": ("timestamp({})", "a time such as '2030-01-31T09:00:00Z'"),
}

# The library logs each error of our functions. Errors belong in alerts, which an erasure can reach.
logging.getLogger("cel").setLevel(logging.CRITICAL)


class Evaluator:
    """Call it with the variables. Both that and making one raise InvalidInput."""

    def __init__(self, text: str) -> None:
        tree = parse(text)
        self._strict = _compile(text)
        _try_literals(text, tree)
        strict, lenient = (_Rewriter(text, lenient).rewrite(tree) for lenient in (False, True))
        self._functions = {"_length": len} if "_length" in strict else {}
        if self._functions:
            self._strict = _compile(strict)
        self._lenient = _compile(lenient) if lenient != strict else None

    def __call__(self, variables: dict[str, Any]) -> bool:
        try:
            result = _execute(self._strict, variables | self._functions)
        except InvalidInput:
            if self._lenient is None:
                raise
            functions = {"_length": len, "_calculate": _calculate, "_whole": _whole}
            result = _execute(self._lenient, variables | functions)
        if type(result) is not bool:
            raise InvalidInput(f"the expression gave {type(result).__name__}, not true or false")
        return result


def _compile(text: str) -> Any:
    import cel  # It takes a third of a second, and most rule sets have no expression.

    try:
        return cel.compile(text)
    except ValueError as error:
        found = re.search(r"<input>:(\d+):(\d+): (.*?)(?: expecting .*)?$", str(error), re.MULTILINE)
        where = f" at its line {found[1]}, column {found[2]}: {found[3]}" if found else f": {error}"
        hint = r"; write a pattern as a raw string, such as r'\d+'" if found and "\\" in found[3] else ""
        raise InvalidInput(f"the expression is not CEL{where}{hint}") from None


def _execute(program: Any, context: dict[str, Any]) -> Any:
    try:
        return program.execute(context)
    except KeyError as error:
        raise InvalidInput(f"there is no key {error}; test for it with has()") from None
    except BaseException as error:
        # The library raises errors of many built-in types, and PanicException for a fault in its Rust.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InvalidInput(_explain(str(error))) from None


def _explain(message: str) -> str:
    """The library's message, without advice that is meant for the program that embeds it."""
    if found := re.match(r"Undefined variable or function: '(\w+)'", message):
        return f"{found[1]}() got a value of a type that it does not take"
    if message.startswith("Unexpected type: got 'string', want 'int"):
        return "a list has no fields; for its length, write size(x)"
    if message.startswith("No such overload"):
        return "an operator got a value of a type that it does not take, such as null or text for a number"
    return re.sub(r"^Function '_\w+' error: [^:]*: \w+: |\. Check function arguments.*", "", message)


def _try_literals(text: str, tree: Node) -> None:
    for node in tree.walk():
        if node.form in ("function", "method") and node.name in _LITERALS:
            literal, (trial, expected) = node.parts[-1], _LITERALS[node.name]
            try:
                if literal.form == "literal":
                    _execute(_compile(trial.format(text[literal.start : literal.end])), {})
            except InvalidInput:
                raise mistake(text, literal.start, f"expected {expected}") from None


class _Rewriter:
    """Writes an expression out again, changing only the parts that need it."""

    def __init__(self, text: str, lenient: bool) -> None:
        self._text, self._lenient = text, lenient

    def rewrite(self, node: Node) -> str:
        if node.form in ("function", "method") and node.name == "size":
            return self._size(node.parts[0])
        if self._lenient and _is_arithmetic(node):
            return self._chain(node)
        if self._lenient and node.name == "[]" and node.parts[1].name != "string":
            return f"{self.rewrite(node.parts[0])}[_whole({self.rewrite(node.parts[1])})]"
        pieces: list[str] = []
        done = node.start
        for part in node.parts:
            pieces += self._text[done : part.start], self.rewrite(part)
            done = part.end
        return "".join(pieces) + self._text[done : node.end]

    def _size(self, value: Node) -> str:
        size = "(type({0}) == type('') ? _length({0}) : size({0}))"
        if all(each.form in ("variable", "field") for each in value.walk()):
            return size.format(self.rewrite(value))
        # CEL can name a value, so that it is worked out once, only as the variable of a loop.
        return f"[{self.rewrite(value)}].map(_value, {size.format('_value')})[0]"

    def _chain(self, node: Node) -> str:
        """`a * b + c` is one call, because the library allows only so many calls within calls."""
        symbols, operands = "", []
        while _is_arithmetic(node):
            symbols = node.name + symbols
            node, right = node.parts
            operands.append(self.rewrite(right))
        return f"_calculate('{symbols}', {', '.join([self.rewrite(node), *reversed(operands)])})"


def _is_arithmetic(node: Node) -> bool:
    return node.form == "operator" and node.name in _ARITHMETIC


def _whole(index: Any) -> Any:
    return int(index) if type(index) is float and index.is_integer() else index


def _calculate(symbols: str, result: Any, *operands: Any) -> Any:
    for symbol, operand in zip(symbols, operands, strict=True):
        result = _apply(symbol, result, operand)
    return result


def _apply(symbol: str, left: Any, right: Any) -> Any:
    if type(left) is type(right) is int:
        return _apply_to_integers(symbol, left, right)
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        if symbol == "/" and right == 0:
            return left * math.copysign(math.inf, right)  # As CEL divides doubles.
        if symbol == "%" and (right == 0 or math.isinf(left)):
            return math.nan
    elif symbol not in "+-" or (type(left), type(right)) not in _ADDABLE:
        names = ("null" if each is None else type(each).__name__ for each in (left, right))
        raise InvalidInput(f"{symbol} does not take {' and '.join(names)}")
    return _ARITHMETIC[symbol](left, right)


def _apply_to_integers(symbol: str, left: int, right: int) -> Any:
    if symbol not in "/%":
        return _ARITHMETIC[symbol](left, right)
    if right == 0:
        raise InvalidInput("an integer was divided by zero")
    # CEL rounds towards zero, where Python rounds down.
    quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return quotient if symbol == "/" else left - quotient * right
