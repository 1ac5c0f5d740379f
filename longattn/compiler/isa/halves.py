"""Conversions between float32 and the bits of float16 or bfloat16, for scalars and vectors."""

from tvm.tirx.script import builder as T

from longattn._spec.targets import CpuTarget
from longattn.compiler.ir import Expr, cast, let


class Halves:
    """Converts `lanes` values at a time, rounding to nearest even."""

    def __init__(self, target: CpuTarget, lanes: int) -> None:
        self._native = target.machine == "aarch64" or "f16c" in target.features
        self._lanes = lanes

    def widen(self, bits: Expr, dtype: str) -> Expr:
        """Return the float32 values of uint16 `bits`."""
        if dtype == "float16" and self._native:
            return cast(self._as("float16", bits), "float32")
        word = let(cast(bits, "uint32"))
        if dtype == "bfloat16":
            return self._as("float32", word << self._word(16))
        size = let((word & self._word(0x7FFF)) << self._word(13))
        normal = let(size + self._word(112 << 23))
        special = normal + self._word(112 << 23)
        # Lend a subnormal a leading one, and take it away again in floating point.
        lent = self._as("float32", normal + self._word(1 << 23))
        tiny = self._as("uint32", lent - self._as("float32", self._word(113 << 23)))
        finite = T.Select(size < self._word(1 << 23), tiny, normal)
        size = T.Select(size >= self._word(31 << 23), special, finite)
        return self._as("float32", size | (word & self._word(0x8000)) << self._word(16))

    def narrow(self, value: Expr, dtype: str) -> Expr:
        """Return the uint16 bits of float32 `value`."""
        if dtype == "float16" and self._native:
            return self._as("uint16", cast(value, "float16"))
        word = let(self._as("uint32", value))
        size = let(word & self._word(0x7FFFFFFF))
        is_nan = size > self._word(0x7F800000)
        if dtype == "bfloat16":
            bits = T.Select(is_nan, self._word(0x7FC0), self._round(word, 16))
            return cast(bits, "uint16")
        # Adding one half leaves a subnormal's rounded bits at the bottom of the word.
        half = self._word(126 << 23)
        tiny = self._as("uint32", self._as("float32", size) + self._as("float32", half)) - half
        normal = self._round(size - self._word(112 << 23), 13)
        finite = T.Select(size < self._word(113 << 23), tiny, normal)
        special = T.Select(is_nan, self._word(0x7E00), self._word(0x7C00))
        bits = T.Select(size >= self._word(143 << 23), special, finite)
        return cast(bits | (word >> self._word(16)) & self._word(0x8000), "uint16")

    def _round(self, word: Expr, dropped: int) -> Expr:
        odd = (word >> self._word(dropped)) & self._word(1)
        return (word + self._word(2 ** (dropped - 1) - 1) + odd) >> self._word(dropped)

    def _type(self, dtype: str) -> str:
        return dtype if self._lanes == 1 else f"{dtype}x{self._lanes}"

    def _as(self, dtype: str, value: Expr) -> Expr:
        return T.reinterpret(self._type(dtype), value)

    def _word(self, value: int) -> Expr:
        return cast(value, self._type("uint32"))
