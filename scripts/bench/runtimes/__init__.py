"""Forward attention by the inference runtimes, each in every way that it offers for a problem.

Each gets its inputs in the layout that it likes, with masks and caches made beforehand. Neither
has a backward pass. Where one has no bfloat16 kernel it gets float16, which moves as many bytes.
"""

from harness import Call

from runtimes import ort, vino
from runtimes.problem import Problem

__all__ = ["Problem", "contenders"]


def contenders(problem: Problem) -> dict[str, Call]:
    return dict([*ort.contenders(problem), *vino.contenders(problem)])
