"""What nvcc makes of C expressions gives, in the simulator, what Python and torch give for them.

NVIDIA's maths library is long runs of bit tricks, so a misread instruction shows in its results.
"""

import math
import operator
import random
import struct

import pytest
import torch
from simulated import programs

COUNT = 256
FLOATS = {
    "float": torch.float32,
    "double": torch.float64,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
}
INTEGERS = {
    f"{sign}int{bits}_t": getattr(torch, f"{sign}int{bits}")
    for sign in ("", "u")
    for bits in (16, 32, 64)
}
DTYPES = FLOATS | INTEGERS
WIDE, HALVES = ["float", "double"], ["__half", "__nv_bfloat16"]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def dot(first, a, second, b):
    left, right = (
        struct.unpack(f, struct.pack("I", x % 2**32)) for f, x in ((first, a), (second, b))
    )
    return sum(map(operator.mul, left, right))


def saturated(x, dtype):
    limits = torch.iinfo(dtype)
    return torch.tensor(
        [int(min(max(v, limits.min), limits.max)) for v in x.nan_to_num().tolist()], dtype=dtype
    )


def toward(direction, exact, dtype=torch.float32):
    near = exact.to(dtype)
    wrong = (near.double() - exact) * direction < 0
    return torch.where(wrong, near.nextafter(near.new_tensor(direction * math.inf)), near)


_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sin cos tan atan asinh sinh tanh erf erfc rsqrt"
#: An expression, its types, its value in float64, and the units of the last place that it may lose.
#: A # is the suffix of C's functions on floats.
FLOAT_CASES = [
    ("a + b", FLOATS, operator.add, 0),
    ("a - b", FLOATS, operator.sub, 0),
    ("a * b", FLOATS, operator.mul, 0),
    ("a / b", WIDE, operator.truediv, 0),
    ("a / b", HALVES, operator.truediv, 1),
    ("a < b ? -a : b", FLOATS, lambda a, b: torch.where(a < b, -a, b), 0),
    ("!(a >= b) || a != a", FLOATS, lambda a, b: ~(a >= b), 0),
    ("fmax#(a, b)", WIDE, torch.fmax, 0),
    ("fmin#(fabs#(a), b)", WIDE, lambda a, b: a.abs().fmin(b), 0),
    ("copysign#(a, b)", WIDE, torch.copysign, 0),
    ("fmod#(a, b)", WIDE, torch.fmod, 0),
    ("pow#(a, b)", WIDE, torch.pow, 6),
    ("atan2#(a, b)", WIDE, torch.atan2, 4),
    ("sqrt#(a)", WIDE, lambda a, b: a.sqrt(), 1),
    *((f"{f}#(a)", WIDE, lambda a, b, f=f: getattr(a, f)(), 6) for f in _FUNCTIONS.split()),
    *((f"{f}#(a)", WIDE, lambda a, b, f=f: getattr(a, f)(), 0) for f in ("floor", "ceil", "trunc")),
    ("rint#(a)", WIDE, lambda a, b: a.round(), 0),
    ("round#(a)", WIDE, lambda a, b: (a.abs() + 0.5).floor().copysign(a), 0),
    ("sin#(a * 0x1p60f)", WIDE, lambda a, b: (a * 2.0**60).sin(), 4),
    ("isinf(a) + 2 * isnan(b)", WIDE, lambda a, b: a.isinf() + 2 * b.isnan(), 0),
    ("__saturatef(a)", ["float"], lambda a, b: a.nan_to_num().clamp(0, 1), 0),
    ("__fmul_rd(a, b)", ["float"], lambda a, b: toward(-1, a * b), 0),
    ("__fmaf_ru(a, b, 0)", ["float"], lambda a, b: toward(1, a * b), 0),
    ("__fdividef(a, b)", ["float"], operator.truediv, 2),
    ("__tanhf(a)", ["float"], lambda a, b: a.tanh(), 2**12 + 4),  # The ISA promises 11 bits.
    ("__log2f(a)", ["float"], lambda a, b: a.log2(), 4),
    ("__hfma(a, b, a)", HALVES, lambda a, b: a * b + a, 1),
    ("__hmax(__habs(a), b)", HALVES, lambda a, b: a.abs().fmax(b), 0),
    ("__hmax_nan(a, b)", HALVES, torch.maximum, 0),
    ("__hfma_relu(a, b, T(0))", HALVES, lambda a, b: (a * b).relu(), 0),
    ("hexp(a)", HALVES, lambda a, b: a.exp(), 1),
    ("hlog(a)", HALVES, lambda a, b: a.log(), 1),
    ("hsqrt(a)", HALVES, lambda a, b: a.sqrt(), 1),
    ("hfloor(a)", HALVES, lambda a, b: a.floor(), 0),
    ("__hmul2({a, b}, {b, b}).x", HALVES, operator.mul, 0),
    ("__hsub2({a, a}, {a, b}).y", HALVES, operator.sub, 0),
    ("__hlt2({a, a}, {a, b}).y", HALVES, operator.lt, 0),
    ("__floats2half2_rn(a, b).y", ["float"], lambda a, b: b.half(), 0),
    ("__floats2bfloat162_rn(a, b).x", ["float"], lambda a, b: a.bfloat16(), 0),
    ("__float2half_ru(a)", ["float"], lambda a, b: toward(1, a, torch.float16), 0),
    ("__float2bfloat16_rd(a)", ["float"], lambda a, b: toward(-1, a, torch.bfloat16), 0),
    ("float(a)", ["double"], lambda a, b: a.float(), 0),
    ("int(a == a ? a * 0x1p29f : 0)", WIDE, lambda a, b: saturated(a * 2**29, torch.int32), 0),
    ("unsigned(a == a ? a : 0)", ["double"], lambda a, b: saturated(a, torch.uint32), 0),
]

_32, _64 = ["int32_t", "uint32_t"], ["int64_t", "uint64_t"]
#: An expression, its types, and its value before it wraps around. b is neither 0 nor -1.
INTEGER_CASES = [
    ("a / b", INTEGERS, truncated),
    ("a % b", INTEGERS, lambda a, b: a - truncated(a, b) * b),
    ("a / 7 + a % 1000", INTEGERS, lambda a, b: truncated(a, 7) + a - truncated(a, 1000) * 1000),
    ("uint64_t(a) * b - a", INTEGERS, lambda a, b: a * b - a),
    ("a >> (b & 15)", INTEGERS, lambda a, b: a >> (b & 15)),
    ("uint64_t(a) << (b & 63)", INTEGERS, lambda a, b: a << (b & 63)),
    ("a < b ? ~a : a ^ b", INTEGERS, lambda a, b: ~a if a < b else a ^ b),
    ("max(a, b) | min(a, T(9))", _32 + _64, lambda a, b: max(a, b) | min(a, 9)),
    ("int8_t(a) + (b >> 5 & 63)", INTEGERS, lambda a, b: (a + 128) % 256 - 128 + (b >> 5 & 63)),
    ("__int128(a) * b >> 64", _64, lambda a, b: a * b >> 64),
    ("(__int128(a) * 0x100000003 + b) >> 40", _64, lambda a, b: (a * 0x100000003 + b) >> 40),
    ("__mulhi(a, b)", ["int32_t"], lambda a, b: a * b >> 32),
    ("__popcll(a)", ["uint64_t"], lambda a, b: a.bit_count()),
    ("__clzll(a)", ["uint64_t"], lambda a, b: 64 - a.bit_length()),
    ("__brev(a)", ["uint32_t"], lambda a, b: int(f"{a:032b}"[::-1], 2)),
    ("__ffs(a)", ["int32_t"], lambda a, b: (a & -a).bit_length()),
    ("__funnelshift_l(a, b, b)", ["uint32_t"], lambda a, b: (b << 32 | a) << b % 32 >> 32),
    ("__funnelshift_rc(a, b, b & 63)", ["uint32_t"], lambda a, b: (b << 32 | a) >> min(b & 63, 32)),
    ("__byte_perm(a, b, 0x5432)", ["uint32_t"], lambda a, b: (b << 32 | a) >> 16),
    ("__sad(a, b, 1)", ["int32_t"], lambda a, b: abs(a - b) + 1),
    ("__dp4a(a, b, a)", ["int32_t"], lambda a, b: a + dot("4b", a, "4b", b)),
    ("__dp4a(a, b, a)", ["uint32_t"], lambda a, b: a + dot("4B", a, "4B", b)),
    ("__dp2a_hi(a, b, 0)", ["int32_t"], lambda a, b: dot("2h", a, "xx2b", b)),
    ("double(a >> 12)", _32 + _64, lambda a, b: a >> 12),
]

CASES = [
    (text, kind, *rest) for text, kinds, *rest in FLOAT_CASES + INTEGER_CASES for kind in kinds
]


@pytest.fixture(scope="module")
def module():
    return programs.compiled(
        "".join(
            f"KERNEL case{index}({kind}* as, {kind}* bs, {kind}* out) {{ using T = {kind}; "
            f"T a = as[threadIdx.x], b = bs[threadIdx.x]; "
            f"out[threadIdx.x] = T({spelled(text, kind)}); }}\n"
            for index, (text, kind, *_) in enumerate(CASES)
        )
    )


def spelled(text, kind):
    return text.replace("#", "f" * (kind == "float"))


def floats(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(COUNT, generator=generator, dtype=torch.float64) * 3
    special = torch.tensor([0, -0.0, 1, -1, 0.5, 2.5, math.inf, -math.inf, math.nan, 1e-3])
    x[:100] = special.repeat(10) if seed else special.repeat_interleave(10)
    return x.to(dtype)


def integers(dtype, seed):
    generator, limits = random.Random(seed), torch.iinfo(dtype)
    values = [
        generator.randint(limits.min, limits.max) >> generator.randrange(limits.bits)
        for _ in range(COUNT)
    ]
    values[seed : seed + 2] = limits.min, limits.max
    return torch.tensor([3 if seed and x in (0, -1) else x for x in values], dtype=dtype)


@pytest.mark.parametrize("index", range(len(CASES)), ids=[f"{x[1]} {x[0]}" for x in CASES])
def test_an_expression(index, module):
    _, kind, reference, *lost = CASES[index]
    dtype = DTYPES[kind]
    a, b = ((floats if lost else integers)(dtype, seed) for seed in (0, 1))
    out = torch.empty_like(a)
    programs.launch(module, f"case{index}", a, b, out, block=[COUNT], outputs=[2])
    if lost:
        limits = torch.finfo(dtype)
        error = lost[0] * limits.eps
        expected = reference(a.double(), b.double()).to(dtype)
        torch.testing.assert_close(
            out, expected, rtol=error, atol=error * limits.tiny, equal_nan=True
        )
    else:
        modulus = 2 ** torch.iinfo(dtype).bits
        expected = [reference(x, y) % modulus for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert [x % modulus for x in out.tolist()] == expected
