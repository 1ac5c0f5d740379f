"""What suites yield: rows of the table, and curves for the plots."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.memory import MIB

#: Our name among contenders.
OURS = "longattn"


@dataclass(frozen=True)
class Figure:
    """One measurement: a value, what it was derived from, and the bound it should keep."""

    case: str
    value: float
    unit: str
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None
    loses: bool = False  # A peer is better, whether or not there is a target.
    peer: str = ""  # The fastest.
    minor: bool = False  # The page shows it only if it is a loss.

    @property
    def result(self) -> str:
        return self._with_unit(self.value)

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f">= {self._with_unit(self.at_least)}"
        return "" if self.at_most is None else f"<= {self._with_unit(self.at_most)}"

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return "met" if self.value >= self.at_least else "missed"
        if self.at_most is not None:
            return "met" if self.value <= self.at_most else "missed"
        return "we lose" if self.loses else ""

    def _with_unit(self, value: float) -> str:
        return _number(value) + ("" if self.unit.startswith(("x", "%")) else " ") + self.unit


@dataclass(frozen=True)
class Curves:
    """One panel of docs/images/<image>.png, on logarithmic axes."""

    image: str
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    note: str = ""


def speedup(case: str, times: Mapping[str, float], *, at_least: float | None = None) -> Figure:
    """How many times as fast `times[OURS]` is as the fastest of the others."""
    peers = sorted((name for name in times if name != OURS), key=times.__getitem__)
    ratio = times[peers[0]] / times[OURS]
    detail = "; ".join(f"{name} {duration(times[name])}" for name in [OURS, *peers])
    return Figure(
        case, ratio, "x as fast", detail, at_least=at_least, loses=ratio < 1, peer=peers[0]
    )


def cost(case: str, seconds: float, baseline: float, *, at_most: float | None = None) -> Figure:
    """How many times as long one of our calls takes as another."""
    detail = f"{duration(seconds)} against {duration(baseline)}"
    return Figure(case, seconds / baseline, "x the time", detail, at_most=at_most)


def memory_share(case: str, ours: int, baseline: int, *, at_most: float | None = None) -> Figure:
    """The ratio of two results of `peak_memory`."""
    detail = f"{_number(ours / MIB)} MiB against {_number(baseline / MIB)} MiB"
    return Figure(case, ours / baseline, "x the memory", detail, at_most=at_most)


def amount(
    case: str,
    value: float,
    unit: str,
    detail: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Figure:
    """Any other measurement."""
    return Figure(case, float(value), unit, detail, at_least, at_most)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{_number(seconds / size)} {unit}"
    return f"{_number(seconds * 1e6)} µs"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
