"""Reads a CEL expression into a tree, whose nodes know their place in the text.

The CEL library evaluates expressions, but does not show its own tree. Ours serves to check an
expression, to find what it reads, and to rewrite parts of its text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from statelog_schemas.errors import InvalidInput

# The CEL library recurses on the native stack, which Python cannot guard.
CHARACTERS_MAX = 2000
OPERATORS_MAX = 200
DEPTH_MAX = 24

_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\n\f]+|//[^\n]*)
    |(?P<string>[bB]?(?:
        [rR](?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"[^"\n]*"|'[^'\n]*')
        |"{3}(?:[^\\]|\\.)*?"{3}|'{3}(?:[^\\]|\\.)*?'{3}|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'))
    |(?P<number>0x[0-9a-fA-F]+[uU]?|\d+[uU]|(?:\d*\.\d+|\d+)(?:[eE][-+]?\d+)?)
    |(?P<name>[A-Za-z_]\w*)
    |(?P<symbol>&&|\|\||[=!<>]=|[\s\S])""",
    re.VERBOSE | re.ASCII,
)
_WORDS = {"true": "bool", "false": "bool", "null": "null", "in": "symbol"}
# From the loosest to the tightest.
_BINARY = (("||",), ("&&",), ("<", "<=", ">", ">=", "==", "!=", "in"), ("+", "-"), ("*", "/", "%"))
_OPERATORS = {"!", "?", ".", "[", *(symbol for level in _BINARY for symbol in level)}
_HINTS = {
    "and": "write &&",
    "or": "write ||",
    "not": "write !",
    "=": "write == to compare",
    "&": "write &&",
    "|": "write ||",
    "if": "write CONDITION ? THEN : ELSE",
    **dict.fromkeys("\"'", "the quote is not closed"),
    **dict.fromkeys("“”‘’", "write straight quotes"),
    "\N{NO-BREAK SPACE}": "it is a no-break space, so type a plain one",
}


class Node(NamedTuple):
    """One part of an expression. It covers text[start:end], and a mistake in it is shown at `place`.

    | form      | name                  | parts                      |
    | literal   | its type              |                            |
    | variable  | its name              |                            |
    | field     | the field             | the object                 |
    | function  | the function          | the arguments              |
    | method    | the method            | the object, the arguments  |
    | operator  | +, &&, ?:, [], ...    | the operands               |
    | prefix    | a run of ! or of -    | the operand                |
    | brackets  | (, [ or {             | what is between them       |
    """

    form: str
    name: str
    parts: tuple["Node", ...]
    start: int
    end: int
    place: int

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def mistake(text: str, offset: int, problem: str, what: str = "cannot run") -> InvalidInput:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return InvalidInput(f"the expression {what} at its line {line}, column {column}: {problem}")


def parse(text: str) -> Node:
    """Raises InvalidInput. The library has the last word on details, such as the escapes in a string."""
    too_large = InvalidInput("the expression is too long or nested too deeply; split it into several rules")
    if len(text) > CHARACTERS_MAX:
        raise too_large
    tokens = [
        _Token(_WORDS.get(match[0], str(match.lastgroup)), match[0], *match.span())
        for match in _TOKEN.finditer(text)
        if match.lastgroup != "space"
    ]
    depth = operators = 0
    for token in tokens:
        depth = max(0, depth + (token.text in ("(", "[", "{")) - (token.text in (")", "]", "}")))
        operators += token.text in _OPERATORS
        if depth > DEPTH_MAX or operators > OPERATORS_MAX:
            raise too_large
    parser = _Parser(text, tokens)
    tree = parser.expression()
    parser.expect("")
    return tree


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


class _Parser:
    def __init__(self, text: str, tokens: list[_Token]) -> None:
        self._text = text
        self._tokens = [_Token("end", "", len(text), len(text)), *reversed(tokens)]
        self._end = 0

    def expression(self) -> Node:
        condition = self._binary(0)
        if not (mark := self._accept("?")):
            return condition
        then = self._binary(0)
        self.expect(":")
        return self._operator("?:", mark, condition, then, self.expression())

    def expect(self, text: str) -> None:
        if not self._accept(text):
            raise self._unexpected()

    def _binary(self, level: int) -> Node:
        if level == len(_BINARY):
            return self._prefixed()
        left = self._binary(level + 1)
        while symbol := self._accept(*_BINARY[level]):
            left = self._operator(symbol.text, symbol, left, self._binary(level + 1))
        return left

    def _prefixed(self) -> Node:
        if not (first := self._accept("!", "-")):
            return self._member()
        run = first.text
        while self._accept(first.text):
            run += first.text
        operand = self._prefixed()
        return Node("prefix", run, (operand,), first.start, self._end, first.start)

    def _member(self) -> Node:
        node = self._primary()
        while symbol := self._accept(".", "["):
            if symbol.text == "[":
                index = self.expression()
                self.expect("]")
                node = self._operator("[]", symbol, node, index)
                continue
            if self._tokens[-1].kind != "name":
                raise self._unexpected()
            name = self._take()
            form, arguments = ("method", self._items(")")) if self._accept("(") else ("field", ())
            node = Node(form, name.text, (node, *arguments), node.start, self._end, name.start)
        return node

    def _primary(self) -> Node:
        token = self._tokens[-1]
        if token.kind in ("symbol", "end") and token.text not in ("(", "[", "{"):
            raise self._unexpected()
        self._take()
        parts: tuple[Node, ...] = ()
        form, name = "brackets", token.text
        if token.text == "(":
            parts = (self.expression(),)
            self.expect(")")
        elif token.kind == "symbol":
            parts = self._items("]" if token.text == "[" else "}")
        elif token.kind == "name":
            form, parts = ("function", self._items(")")) if self._accept("(") else ("variable", ())
        else:
            form, name = "literal", "bytes" if token.text[0] in "bB" else token.kind
        return Node(form, name, parts, token.start, self._end, token.start)

    def _items(self, closing: str) -> tuple[Node, ...]:
        items: list[Node] = []
        while self._tokens[-1].text not in (closing, ","):
            items.append(self.expression())
            if closing == "}":
                self.expect(":")
                items.append(self.expression())
            if not self._accept(","):
                break
        if not items:
            self._accept(",")
        self.expect(closing)
        return tuple(items)

    def _operator(self, name: str, symbol: _Token, *operands: Node) -> Node:
        return Node("operator", name, operands, operands[0].start, self._end, symbol.start)

    def _accept(self, *texts: str) -> _Token | None:
        return self._take() if self._tokens[-1].text in texts else None

    def _take(self) -> _Token:
        token = self._tokens.pop()
        self._end = token.end
        return token

    def _unexpected(self) -> InvalidInput:
        token = self._tokens[-1]
        problem = f"{token.text[:40]!r} is not expected here" if token.text else "it ends too soon"
        hint = f"; {_HINTS[token.text]}" if token.text in _HINTS else ""
        if token.text.isalpha() and not token.text.isascii():
            hint = "; write such a key as in state['größe']"
        elif self._text[: self._end].split()[-1:] == ["not"]:
            hint = f"; for not, {_HINTS['not']}"
        return mistake(self._text, token.start, problem + hint, "is not CEL")
