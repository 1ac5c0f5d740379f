"""Turns one kernel's PTX into the words that native/scheduler.h executes.

Every register and constant gets rows, every variable an address, and every call a copy of its
function, so that the engine looks nothing up and needs no stack.
"""

import array
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from longattn.compiler.simulator import instructions, ptx
from longattn.compiler.simulator.errors import Unsupported
from longattn.compiler.simulator.memory import Table

#: `FixedRow` in native/machine.h.
_FIXED_ROWS = (
    "%zero",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%lanemask_lt", "%dynamic_smem_size", "%carry"),
)
#: The opcodes that the assembler may emit, whether or not the text has them.
OWN_OPCODES = (
    *("bra", "ret", "not.pred", "cvt.s64.s32", "cvt.u64.u32"),
    *(f"{way}.{sizes}" for way in ("pack", "unpack") for sizes in ("32.16", "64.32", "64.16")),
)
SHARED_PAGE = 1024
_LOCAL_WINDOW, _PARAMETER_WINDOW = 0xFFF2 << 48, 0xFFF3 << 48  # `window` in native/memory.h.
_OPERAND = re.compile(r"\[[^\],]*|[^\s,{}|();\]]+")
_SHARED_ACCESS = re.compile(r"(?:ld|st|atom|red)(?!.*\.(?:global|local|param|const))\.")


words = functools.partial(array.array, "I")


class _Name(NamedTuple):
    """A register, or else a constant such as a variable's address."""

    row: int
    kind: str
    value: int | None = None


@dataclass
class Program:
    """A kernel that is ready to run."""

    function: ptx.Function
    architecture: int
    code: "array.array[int]" = field(default_factory=words)
    statements: list[str] = field(default_factory=list)
    rows: int = len(_FIXED_ROWS)
    constants: "array.array[int]" = field(default_factory=words)  # Pairs of a row and its value.
    parameter_offsets: list[int] = field(default_factory=list)
    parameter_bytes: int = 0
    shared_arrays: list[int] = field(default_factory=list)  # Pairs of an address and a size.
    dynamic_shared_address: int = 0
    shared_cell_bytes: int = 4  # No access to shared memory is smaller.
    local_bytes: int = 0
    tables: list[Table] = field(default_factory=list)


def assemble(unit: ptx.Unit, kernel: str, forms: Mapping[str, int]) -> Program:
    """`forms` has the engine's number for each opcode."""
    return _Assembler(unit, kernel, forms).program


class _Assembler:
    def __init__(self, unit: ptx.Unit, kernel: str, forms: Mapping[str, int]) -> None:
        self.unit, self.forms = unit, forms
        self.program = program = Program(unit.functions[kernel], unit.architecture)
        self.constant_rows: dict[int, int] = {}
        self.calls: list[str] = []  # The functions that are being copied in.
        self.names = {name: _Name(row, "u32") for row, name in enumerate(_FIXED_ROWS)}
        self.names |= {"_": self._register("b64"), "WARP_SZ": _Name(0, "", 32)}
        bodies = [ptx.variables(function.body) for function in unit.functions.values()]
        self._place_shared(
            [x for xs in (unit.variables, *bodies) for x in xs if x.space == "shared"]
        )
        for variable in unit.variables:
            if variable.space != "shared":
                self._place_table(variable)
        for parameter in program.function.parameters:
            offset = _round_up(program.parameter_bytes, parameter.alignment)
            self.names[parameter.name] = _Name(0, "", _PARAMETER_WINDOW + offset)
            program.parameter_offsets.append(offset)
            program.parameter_bytes = offset + parameter.size
        self._function(program.function)
        self._emit("ret", 0, [])
        program.local_bytes = _round_up(program.local_bytes, 16)

    def _place_shared(self, variables: list[ptx.Variable]) -> None:
        """An empty page lies around each array, so that an overrun meets no other."""
        address = SHARED_PAGE
        for variable in sorted(variables, key=lambda variable: not variable.count):
            self.names[variable.name] = _Name(0, "", address)
            if variable.count:
                self.program.shared_arrays += address, variable.size
                address = _round_up(address + variable.size, SHARED_PAGE) + SHARED_PAGE
        self.program.dynamic_shared_address = address

    def _place_table(self, variable: ptx.Variable) -> None:
        size = variable.item_bytes
        values = (ptx.number(value).to_bytes(8, "little")[:size] for value in variable.values)
        try:
            table = Table(variable.size, b"".join(values))
        except ValueError:
            raise self._unknown(variable.name, "values") from None
        self.program.tables.append(table)
        self.names[variable.name] = _Name(0, "", table.region.begin)

    def _register(self, kind: str) -> _Name:
        self.program.rows += (rows := 1 + kind.endswith("64"))
        return _Name(self.program.rows - rows, kind)

    def _function(self, function: ptx.Function) -> None:
        code = self.program.code
        # For each open brace: the names that it hides, its labels, and its branches.
        scopes: list[tuple[dict[str, _Name | None], dict[str, int], list[tuple[int, str]]]] = []
        for statement in ("{", *function.statements(), "$end:", "}"):
            if statement == "{":
                scopes.append(({}, {}, []))
            elif statement == "}":
                hidden, labels, branches = scopes.pop()
                self.names.update((name, old) for name, old in hidden.items() if old)
                for position, label in branches:
                    if label in labels:
                        code[position] = labels[label]
                    elif scopes:
                        scopes[-1][2].append((position, label))
                    else:
                        raise Unsupported(f"{function.name} branches to {label}, which it lacks.")
            elif statement[-1] == ":":
                scopes[-1][1][statement[:-1]] = len(code)
            elif statement[0] == ".":
                declared = self._declare(statement)
                scopes[-1][0].update((name, self.names.get(name)) for name in declared)
                self.names |= declared
            elif target := self._instruction(statement):
                scopes[-1][2].append((len(code) - 1, target))

    def _declare(self, statement: str) -> dict[str, _Name]:
        if match := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*);", statement):
            return {
                name: self._register(match[1])
                for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2])
                for name in ([f"{stem}{i}" for i in range(int(count))] if count else [stem])
            }
        if not (variables := ptx.variables(statement)):
            raise self._unknown(statement, "declaration")
        variable = variables[0]
        if variable.space == "shared":
            return {}
        address = _round_up(self.program.local_bytes, variable.alignment)
        self.program.local_bytes = address + variable.size
        window = _LOCAL_WINDOW if variable.space == "param" else 0
        return {variable.name: _Name(0, "", window + address)}

    def _instruction(self, statement: str) -> str | None:
        """Emit a statement. If it is a branch, return the label that its last word must get."""
        self.program.statements.append(statement)
        opcode, *tokens = _OPERAND.findall(statement)
        guard = 0
        if opcode[0] == "@":
            guard = 2 * self.names[opcode.lstrip("@!")].row + (opcode[1] == "!")
            opcode, *tokens = tokens
        head = opcode.partition(".")[0]
        if head == "bra" or (head == "ret" and self.calls):
            self._emit("bra", guard, [0])
            return tokens[0] if tokens else "$end"
        if head == "call" and not guard:
            self._call(statement, tokens)
            return None
        if head == "mov" and len(tokens) > 2:
            way = "unpack" if statement.index("{") < statement.index(",") else "pack"
            bits = int(opcode.removeprefix("mov.b"))
            opcode = f"{way}.{bits}.{bits // (len(tokens) - 1)}"
        elif head == "shfl" and "|" not in statement:
            tokens.insert(1, "_")
        form = instructions.describe(opcode) if opcode in self.forms else None
        if not form:
            raise self._unknown(statement, f"instruction {opcode}")
        try:
            operands = [word for token in tokens for word in self._operand(token)]
        except (KeyError, ValueError):
            raise self._unknown(statement, "operand") from None
        ignores_source = head == "cp" and tokens and self._kind(tokens[-1]) == "pred"
        if form.operands not in (None, len(operands)) or ignores_source:
            raise self._unknown(statement, f"form of {opcode}")
        self._emit(opcode, guard, operands)
        if head in ("ld", "ldu", "cvt"):
            self._widen(opcode, guard, tokens)
        return None

    def _widen(self, opcode: str, guard: int, tokens: list[str]) -> None:
        """These instructions may put a narrow result in a 64-bit register."""
        converts = opcode.startswith("cvt")
        kind = opcode.split(".")[-2 if converts else -1]
        for token in tokens[:1] if converts else tokens:
            if self._kind(token).endswith("64") and not kind.endswith("64"):
                extension = "cvt.s64.s32" if kind[0] == "s" else "cvt.u64.u32"
                self._emit(extension, guard, [self.names[token].row] * 2)

    def _call(self, statement: str, tokens: list[str]) -> None:
        name = next((token for token in tokens if token in self.unit.functions), None)
        if name is None or name in self.calls:
            raise self._unknown(statement, "external or recursive function")
        function = self.unit.functions[name]
        arguments = [self.names[token] for token in tokens if token != name]
        formals = [variable.name for variable in (*function.results, *function.parameters)]
        self.names.update(zip(formals, arguments, strict=True))
        self.calls.append(name)
        self._function(function)
        self.calls.pop()

    def _operand(self, token: str) -> list[int]:
        name = self.names.get(token)
        if name and name.value is None:
            return [name.row]
        if token[0] == "!":
            opposite = self._register("pred").row
            self._emit("not.pred", 0, [opposite, self.names[token[1:]].row])
            return [opposite]
        base, _, offset = token.lstrip("[").replace(" ", "").partition("+")
        name = self.names.get(base) or _Name(0, "", ptx.number(base))
        added = int(offset or "0", 0)
        if token[0] != "[":
            return [self._constant((name.value or 0) + added)]
        row = name.row if name.value is None else self._constant(name.value)
        wide = name.value is not None or name.kind.endswith("64")
        return [row, row + 1 if wide else 0, added % 2**32]

    def _constant(self, value: int) -> int:
        if value not in self.constant_rows:
            row = self.constant_rows[value] = self._register("b64").row
            self.program.constants.extend((row, value % 2**32, row + 1, value % 2**64 >> 32))
        return self.constant_rows[value]

    def _kind(self, token: str) -> str:
        return self.names[token].kind if token in self.names else ""

    def _emit(self, opcode: str, guard: int, operands: list[int]) -> None:
        program = self.program
        statement = len(program.statements) - 1
        program.code.extend((self.forms[opcode], guard, statement, len(operands), *operands))
        if opcode.endswith(("8", "16")) and _SHARED_ACCESS.match(opcode):
            program.shared_cell_bytes = min(program.shared_cell_bytes, 1 + opcode.endswith("16"))

    def _unknown(self, statement: str, what: str) -> Unsupported:
        return Unsupported(
            f"The simulator does not know the {what} in `{' '.join(statement.split())}`, which "
            f"{self.program.function.name} uses. Check that kernel on a GPU."
        )


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
