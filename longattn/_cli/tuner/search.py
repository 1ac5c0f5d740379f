"""The search over one kernel's tiles: always try the nearest neighbours of the best so far."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from longattn._cli.children import ChildError, TimeLimitError
from longattn._cli.tuner import report
from longattn._cli.tuner.journal import Journal, Times, Trial
from longattn._spec.kernel import Parameters

Space = Mapping[str, Sequence[int | str]]

#: A smaller gain is within the noise, and the default stays.
WORTHWHILE = 1.02
#: The best of many noisy times flatters its tile, so this many leaders are measured again.
_FINALISTS = 3


@dataclass(frozen=True)
class Search:
    default: Parameters
    space: Space
    #: Takes tiles and whether to time them for longer, and yields each one's times or failure.
    measure: Callable[[Sequence[Parameters], bool], Iterator[Times | ChildError]]
    journal: Journal
    key: str
    limit: float

    def run(self, budget: int, at_once: int) -> list[Trial]:
        """Try `budget` tiles besides the default, counting those in the journal."""
        total = min(budget, len(self._tiles()))
        if done := len(self._trials()):
            report.progress(f"  resuming after {done} of {max(total, done)} candidates")
        while (done := len(self._trials())) < total:
            tiles = self._nearest()[: min(at_once, total - done)]
            for number, trial in enumerate(self._try(tiles, repeated=False), done + 1):
                report.progress(f"  [{number}/{total}] {report.outcome(trial)}")
        for leader in sorted(self._trials(), key=lambda trial: -trial.speedup)[:_FINALISTS]:
            if leader.speedup > WORTHWHILE and not leader.repeated:
                [trial] = self._try([leader.tile], repeated=True)
                report.progress(f"  [again] {report.outcome(trial)}")
        return self._trials()

    def _nearest(self) -> list[Parameters]:
        """Return the tiles that are left, by their distance from the best so far."""
        trials = self._trials()
        gains = [trial for trial in trials if trial.speedup > WORTHWHILE]
        best = max(gains, key=lambda trial: trial.speedup).tile if gains else self.default
        left = [tile for tile in self._tiles() if all(tile != trial.tile for trial in trials)]
        return sorted(left, key=lambda tile: self._distance(tile, best))

    def _tiles(self) -> list[Parameters]:
        choices = itertools.product(*self.space.values())
        tiles = [{**self.default, **dict(zip(self.space, each, strict=True))} for each in choices]
        return [tile for tile in tiles if tile != self.default]

    def _trials(self) -> list[Trial]:
        """Return the journal's trials, less those that deserve another go with more time."""
        tiles, trials = self._tiles(), self.journal.trials(self.key)
        return [t for t in trials if t.tile in tiles and (t.limit or self.limit) >= self.limit]

    def _distance(self, tile: Parameters, other: Parameters) -> tuple[int, int]:
        """Return the steps between two tiles, then how many parameters they differ in."""
        steps = []
        for name, values in self.space.items():
            order = list(dict.fromkeys([*values, self.default[name]]))
            if all(isinstance(value, int) for value in order):
                order.sort()
            steps.append(abs(order.index(tile[name]) - order.index(other[name])))
        return sum(steps), sum(map(bool, steps))

    def _try(self, tiles: Sequence[Parameters], repeated: bool) -> Iterator[Trial]:
        for tile, result in zip(tiles, self.measure(tiles, repeated), strict=True):
            if isinstance(result, ChildError):
                limit = self.limit if isinstance(result, TimeLimitError) else None
                trial = Trial(tile, problem=str(result).partition("\n")[0], limit=limit)
            else:
                trial = Trial(tile, result, repeated=repeated)
            self.journal.add(self.key, trial)
            yield trial


def winner(trials: Sequence[Trial]) -> Trial | None:
    """Return the fastest trial that beat the default twice, if one did."""
    confirmed = [trial for trial in trials if trial.repeated and trial.speedup > WORTHWHILE]
    return max(confirmed, key=lambda trial: trial.speedup, default=None)
