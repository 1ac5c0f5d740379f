"""What the tuner prints: progress to standard error, and tables to standard output."""

import sys
from collections.abc import Sequence
from statistics import geometric_mean

from longattn._cli.tuner.journal import Trial
from longattn._spec.kernel import Parameters


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tile_text(tile: Parameters) -> str:
    return " ".join(f"{name}={value}" for name, value in tile.items())


def outcome(trial: Trial) -> str:
    result = trial.problem or f"{_time(trial, 0)}, {trial.speedup:.2f}x the default's speed"
    return f"{tile_text(trial.tile)}: {result}"


def table(name: str, default: Trial, trials: Sequence[Trial], chosen: Trial | None) -> str:
    """List the tiles, fastest first. Each has the default's time from its own turns beside it."""
    rows = [(name, "time", "default", "speed", "")]
    for trial in sorted([default, *trials], key=lambda t: -1.0 if t is default else -t.speedup):
        notes = ["default"] * (trial is default) + ["chosen"] * (trial is (chosen or default))
        if trial.problem:
            cells = ("", "", "", trial.problem)
        elif trial is default:
            cells = (_time(trial, 1), _time(trial, 1), "1.00x", ", ".join(notes))
        else:
            cells = (_time(trial, 0), _time(trial, 1), f"{trial.speedup:.2f}x", ", ".join(notes))
        rows.append((f"  {tile_text(trial.tile)}", *cells))
    width = max(len(row[0]) for row in rows)
    lines = (f"{a:{width}} {b:>10} {c:>10} {d:>6}  {e}".rstrip() for a, b, c, d, e in rows)
    return "\n".join(lines)


def _time(trial: Trial, side: int) -> str:
    milliseconds = 1e3 * geometric_mean(times[side] for times in trial.times)
    return f"{milliseconds:.3g} ms" if milliseconds < 999 else f"{milliseconds / 1e3:.3g} s"
