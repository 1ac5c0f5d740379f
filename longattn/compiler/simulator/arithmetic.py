"""What the instructions that work within one lane compute, as C++ over native/numbers.h.

An expression has the sources a, b, c and d, and T for the instruction's type.
"""

import re
from typing import NamedTuple


class Form(NamedTuple):
    """How one opcode, with all of its modifiers, is executed."""

    code: str  # Statements on the `Issue` x.
    flow: str = "plain"  # A `Flow` of native/scheduler.h.
    operands: int | None = None  # The count that `code` assumes, where PTX allows others.


INTEGER, BITS, FLOAT = "[su](?:16|32|64)", "b(?:16|32|64)", "b?f16(?:x2)?|f32|f64"
_ANY = f"{INTEGER}|{BITS}|f32|f64|pred"

#: A name, its types, the types of its result and sources (W is twice T), and its value.
_PLAIN = (
    ("mov", _ANY, "T T", "a"),
    ("selp", _ANY, "T T T pred", "c ? a : b"),
    ("add", INTEGER, "T T T", "a + b"),
    ("sub", INTEGER, "T T T", "a - b"),
    ("add.sat", "s32", "T T T", "clamp_integer<T>(s64(a) + b)"),
    ("sub.sat", "s32", "T T T", "clamp_integer<T>(s64(a) - b)"),
    ("mul.lo", INTEGER, "T T T", "a * b"),
    ("mul.hi", INTEGER, "T T T", "high_product(a, b)"),
    ("mul.wide", "[su](?:16|32)", "W T T", "s64(a) * b"),
    ("mad.lo", INTEGER, "T T T T", "a * b + c"),
    ("mad.hi", INTEGER, "T T T T", "high_product(a, b) + c"),
    ("mad.wide", "[su](?:16|32)", "W T T W", "s64(a) * b + c"),
    ("div", INTEGER, "T T T", "quotient(a, b)"),
    ("rem", INTEGER, "T T T", "a - quotient(a, b) * b"),
    ("sad", INTEGER, "T T T T", "c + (a < b ? b - a : a - b)"),
    ("abs", INTEGER, "T T", "a < 0 ? -a : a"),
    ("neg", INTEGER, "T T", "-a"),
    ("min", INTEGER, "T T T", "least(a, b)"),
    ("max", INTEGER, "T T T", "most(a, b)"),
    ("and", f"{BITS}|pred", "T T T", "a & b"),
    ("or", f"{BITS}|pred", "T T T", "a | b"),
    ("xor", f"{BITS}|pred", "T T T", "a ^ b"),
    ("not", f"{BITS}|pred", "T T", "~a"),
    ("cnot", BITS, "T T", "!a"),
    ("lop3", "b32", "T T T T T", "truth_table(a, b, c, d)"),
    ("shl", BITS, "T T u32", "shift_left(a, b)"),
    ("shr", f"{BITS}|{INTEGER}", "T T u32", "shift_right(a, b)"),
    ("shf.l.wrap", "b32", "T T T T", "(u64(b) << 32 | a) << (c & 31) >> 32"),
    ("shf.l.clamp", "b32", "T T T T", "(u64(b) << 32 | a) << least(c, 32u) >> 32"),
    ("shf.r.wrap", "b32", "T T T T", "(u64(b) << 32 | a) >> (c & 31)"),
    ("shf.r.clamp", "b32", "T T T T", "(u64(b) << 32 | a) >> least(c, 32u)"),
    ("popc", BITS, "u32 T", "__builtin_popcountll(a)"),
    ("clz", BITS, "u32 T", "kBits<T> - 1 - highest_bit(a)"),
    ("bfind", INTEGER, "u32 T", "highest_bit(a)"),
    ("bfind.shiftamt", INTEGER, "u32 T", "highest_bit(a) < 0 ? -1 : kBits<T> - 1 - highest_bit(a)"),
    ("brev", BITS, "T T", "__builtin_elementwise_bitreverse(a)"),
    ("bfe", INTEGER, "T T u32 u32", "extract_field(a, b, c)"),
    ("bfi", BITS, "T T T u32 u32", "insert_field(a, b, c, d)"),
    ("prmt", "b32", "T T T T", "permute_bytes(a, b, c)"),
    *(
        (f"{name}.{a}32", f"{b}32", "T T T T", f"c + dot_product<{a}{bits}, {b}8>(a, b >> {shift})")
        for name, bits, shift in (("dp4a", 8, 0), ("dp2a.lo", 16, 0), ("dp2a.hi", 16, 16))
        for a in "su"
        for b in "su"
    ),
    ("testp.finite", "f32|f64", "pred T", "__builtin_isfinite(a)"),
    ("testp.infinite", "f32|f64", "pred T", "__builtin_isinf(a)"),
    ("testp.number", "f32|f64", "pred T", "a == a"),
    ("testp.notanumber", "f32|f64", "pred T", "a != a"),
    ("cvt.rna.tf32", "f32", "u32 T", "a != a ? ~0u >> 1 : (bit_cast<u32>(a) + 4096) & ~8191u"),
    *(
        row
        for space in ("shared", "local")
        for row in (
            (f"cvta.{space}", "u64", "T T", f"a + window(Space::{space})"),
            (f"cvta.to.{space}", "u64", "T T", f"a - window(Space::{space})"),
        )
    ),
    *(
        (f"cvta{direction}.{space}", "u64", "T T", "a")
        for space in ("global", "const", "param")
        for direction in ("", ".to")
    ),
)

#: The count of sources, and the value. The approximate instructions are nearly exact here.
_FLOAT = {
    "add": (2, "a + b"),
    "sub": (2, "a - b"),
    "mul": (2, "a * b"),
    "div": (2, "a / b"),
    "fma": (3, "__builtin_elementwise_fma(a, b, c)"),
    "mad": (3, "__builtin_elementwise_fma(a, b, c)"),
    "abs": (1, "__builtin_elementwise_abs(a)"),
    "neg": (1, "-a"),
    "min": (2, "float_min(a, b)"),
    "max": (2, "float_max(a, b)"),
    "copysign": (2, "__builtin_elementwise_copysign(b, a)"),
    "rcp": (1, "1 / a"),
    "sqrt": (1, "__builtin_elementwise_sqrt(a)"),
    "rsqrt": (1, "decltype(a)(1 / __builtin_sqrt(a))"),
    "sin": (1, "__builtin_sinf(a)"),
    "cos": (1, "__builtin_cosf(a)"),
    # Rounded to the 11 bits that the ISA promises.
    "tanh": (1, "bit_cast<f32>(bit_cast<u32>(__builtin_tanhf(a)) + 0x1000 & ~0x1FFFu)"),
    "lg2": (1, "__builtin_log2f(a)"),
    "ex2": (1, "approximate_exp2(a)"),
}
_DIRECTIONS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_SMALLEST_NORMAL = {"f16": "0x1p-14f", "bf16": "0x1p-126f", "f32": "0x1p-126f", "f64": "0x1p-1022"}
_COMPARISONS = {
    **{"eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b"},
    **{"gt": "a > b", "ge": "a >= b", "lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"},
    **{"equ": "!(a < b || a > b)", "neu": "a != b", "ltu": "!(a >= b)", "leu": "!(a > b)"},
    **{"gtu": "!(a <= b)", "geu": "!(a < b)", "num": "a == a && b == b", "nan": "a != a || b != b"},
}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}


def describe(opcode: str) -> Form | None:
    """Return the form of an arithmetic opcode, or None if it is no such thing."""
    for family in (_plain, _float, _comparison, _conversion, _carrying):
        if form := family(opcode):
            return form
    return None


def cpp_type(name: str) -> str:
    """Untyped bits and pairs of 16-bit floats are held as unsigned integers."""
    return "u32" if name.endswith("x2") else re.sub(r"^b(?=\d)", "u", name)


def function(value: str, kind: str = "") -> str:
    """Return a C++ function of the sources. For a pair of floats, it works on each of them."""
    text = f"[](auto a, auto b, auto c, auto d) {{ return {value}; }}"
    return f"pairwise<{kind.removesuffix('x2')}>({text})" if kind.endswith("x2") else text


def _elementwise(types: list[str], value: str, before: str = "", kind: str = "") -> Form:
    call = f"elementwise<{', '.join(map(cpp_type, types))}>(x, {function(value, kind)});"
    return Form(before + call, operands=len(types))


def _plain(opcode: str) -> Form | None:
    name, _, kind = opcode.rpartition(".")
    for known, kinds, signature, value in _PLAIN:
        if name == known and re.fullmatch(kinds, kind):
            wide = re.sub(r"\d+", lambda bits: str(2 * int(bits[0])), kind)
            check = "check_divisor<T>(x); " * (name in ("div", "rem"))
            types = signature.replace("W", wide).split()
            return _elementwise(types, value, f"using T = {cpp_type(kind)}; {check}")
    return None


def _float(opcode: str) -> Form | None:
    stem, _, kind = opcode.rpartition(".")
    name, *modifiers = stem.split(".")
    known = {"rn", "approx", "full", "ftz", "sat", "relu", "NaN"}
    if kind in ("f32", "f64"):
        known |= _DIRECTIONS.keys()
    if name not in _FLOAT or not re.fullmatch(FLOAT, kind) or not known.issuperset(modifiers):
        return None
    count, value = _FLOAT[name]
    if count == 3 and "f16" in kind:
        value = "round_to_odd(f64(a) * b + c)"
    if "NaN" in modifiers:
        value = f"a != a || b != b ? a + b : {value}"
    if "ftz" in modifiers:
        value = _flushed(_flush_sources(value, kind), kind)
    return _elementwise([kind] * (count + 1), _limit(value, modifiers), _round(modifiers), kind)


def _comparison(opcode: str) -> Form | None:
    match = re.fullmatch(
        rf"set(p)?\.(\w+)(?:\.(and|or|xor))?(\.ftz)?(?:\.([su]32|{FLOAT}))?"
        rf"\.({INTEGER}|{BITS}|{FLOAT})",
        opcode,
    )
    if not match or match[2] not in _COMPARISONS or bool(match[1]) == bool(match[5]):
        return None
    _, relation, logic, flushes, result, kind = match.groups()
    if kind.endswith("x2") and (logic or result != kind):
        return None
    value = _flush_sources(_COMPARISONS[relation], kind) if flushes else _COMPARISONS[relation]
    if logic:
        value = f"({value}) {_LOGIC[logic]} c"
    if result:
        value = f"({value}) ? 1.f : 0.f" if "f" in result else f"({value}) ? -1 : 0"
    return _elementwise([result or "pred", kind, kind, *["pred"] * bool(logic)], value, kind=kind)


def _conversion(opcode: str) -> Form | None:
    number = f"[su](?:8|16|32|64)|{FLOAT}"
    match = re.fullmatch(rf"cvt((?:\.(?:r[nzmp]i?|ftz|sat|relu))*)\.({number})\.({number})", opcode)
    if not match or match[3].endswith("x2"):
        return None
    modifiers, result, source = match[1].split("."), match[2], match[3]
    value = _flushed("a", source) if "ftz" in modifiers and source == "f32" else "a"
    for name in _TO_WHOLE.keys() & modifiers:
        value = f"__builtin_elementwise_{_TO_WHOLE[name]}({value})"
    if "f" not in result:
        if "f" in source or "sat" in modifiers:
            value = f"{'float_to' if 'f' in source else 'clamp'}_integer<{result}>({value})"
        return _elementwise([result, source], value)
    if "ftz" in modifiers and result == "f32":
        value = _flushed(f"f32({value})", result)
    value = _limit(value, modifiers)
    if "f16" not in result:
        return _elementwise([result, source], value, _round(modifiers))
    half = result.removesuffix("x2")
    for way in _DIRECTIONS.keys() & modifiers:
        value = f"round_toward<{half}>({value}, {_DIRECTIONS[way]})"
    if half != result:
        first, second = value, re.sub(r"\ba\b", "b", value)
        value = f"encode<{half}>({first}) << 16 | encode<{half}>({second})"
        return _elementwise([result, source, source], value)
    return _elementwise([result, source], value)


def _carrying(opcode: str) -> Form | None:
    """The sums of extended precision, in which d is the carry."""
    match = re.fullmatch(r"(add|sub|mad)(c?)(?:\.(lo|hi))?(\.cc)?\.([su])(32|64)", opcode)
    if not match or not (match[2] or match[4]) or (match[1] == "mad") != bool(match[3]):
        return None
    name, takes, part, sets, sign, bits = match.groups()
    left, right = "a", "b"
    if part:
        left = "a * b" if part == "lo" else f"high_product<{sign}{bits}>(a, b)"
        right = "c"
    operator = "-" if name == "sub" else "+"
    value = f"__int128(T({left})) {operator} {right}" + f" {operator} d" * bool(takes)
    options = f"T, {'T' if part else 'void'}, {int(bool(sets))}"
    return Form(f"using T = u{bits}; with_carry<{options}>(x, {function(value)});")


def _flushed(value: str, kind: str) -> str:
    return f"flush({value}, {_SMALLEST_NORMAL[kind.removesuffix('x2')]})"


def _flush_sources(value: str, kind: str) -> str:
    return re.sub(r"\b[abc]\b", lambda source: _flushed(source[0], kind), value)


def _limit(value: str, modifiers: list[str]) -> str:
    if "relu" in modifiers:
        return f"({value}) < 0 ? 0 : ({value})"
    return f"saturate({value})" if "sat" in modifiers else value


def _round(modifiers: list[str]) -> str:
    return "".join(f"Rounding way({_DIRECTIONS[way]}); " for way in _DIRECTIONS.keys() & modifiers)
