"""Reads PTX text into functions and variables. It gives no instruction a meaning."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_NOISE = re.compile(r'//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.pragma\s+"[^"]*"\s*;', re.DOTALL)
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_VARIABLE = re.compile(
    r"\.(shared|global|const|local|param)\s+(?:\.align\s+(\d+)\s+)?\.[bsuf](\d+)\s+"
    r"(?:\.ptr\s+(?:\.[a-z]+\s+)?\.align\s+\d+\s+)?([\w$]+)(?:\[(\d*)\])?\s*(?:=\s*([^;]*))?"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    alignment: int
    item_bytes: int
    count: int  # 0 for dynamic shared memory.
    values: tuple[str, ...]  # The first elements. The others are zero.

    @property
    def size(self) -> int:
        return self.item_bytes * self.count


@dataclass(frozen=True)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    directives: str  # Such as .maxntid.
    body: str

    def statements(self) -> Iterator[str]:
        """Yield each brace, label, declaration and instruction."""
        return iter(_STATEMENT.findall(self.body))


@dataclass
class Unit:
    """What one run of a compiler made."""

    architecture: int
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)


def units(text: str) -> dict[str, str]:
    """Split PTX, or cuobjdump's listing of it, and return the unit that holds each kernel."""
    parts = re.split(r"\n(?=\.version )|\nFatbin ", "\n" + _NOISE.sub("", text))
    return {name: part for part in parts for name in re.findall(r"\.entry\s+([\w$]+)", part)}


def words(unit: str) -> set[str]:
    """Return every opcode in a unit, among some other words, without parsing it."""
    return set(re.findall(r"[\s;{]([a-z][\w.:]*)", unit))


def variables(text: str) -> list[Variable]:
    return [
        Variable(
            space,
            name,
            alignment=int(alignment or int(bits) // 8),
            item_bytes=int(bits) // 8,
            count=1 if count is None else int(count or 0),
            values=tuple(re.findall(r"[^\s{},]+", values or "")),
        )
        for space, alignment, bits, name, count, values in map(
            re.Match.groups, _VARIABLE.finditer(text)
        )
    ]


def parse(text: str) -> Unit:
    """Read one of the texts that `units` returns."""
    target = re.search(r"\.target\s+sm_(\d+)", text)
    unit, position = Unit(int(target[1]) if target else 0), 0
    while match := _FUNCTION.search(text, position):
        unit.variables += [
            x for x in variables(text[position : match.start()]) if x.space != "param"
        ]
        _, results, name, parameters, directives = match.groups("")
        position = _closing_brace(text, match.end())
        body = text[match.end() : position]
        unit.functions[name] = Function(
            name, variables(results), variables(parameters), directives, body
        )
    return unit


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.finditer(r"[{}]", text[start:]):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return start + brace.start()
    raise ValueError("The PTX ends inside a function.")


def number(text: str) -> int:
    """Return the bits of a literal, which is an integer or a float written in hexadecimal."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64
