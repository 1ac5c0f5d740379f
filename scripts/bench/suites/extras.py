"""What `Ranges` and each bias cost beside a plain window of 256. They are made inside the clock."""

from collections.abc import Callable, Iterator

import peers
import torch
from harness import Figure, check_agreement, cost, time_calls
from torch import Tensor

import longattn
from longattn import Alibi, Ranges, RelativeBias, Window

WINDOW = Window(256, 256)


def run(quick: bool) -> Iterator[Figure]:
    inputs = peers.random_inputs(512 if quick else 4096)
    slopes, table = torch.rand(12) / 64, torch.randn(12, 257)
    #: An attention, what else it learns, and the most that it should cost in either pass.
    cases: dict[str, tuple[Callable[..., Tensor], list[Tensor], tuple[float, float]]] = {
        "Ranges that spell it": (spelled, [], (1.15, 1.15)),
        "Alibi": (lambda *x: biased(x, Alibi(x[3])), [slopes], (1.25, 1.4)),
        "RelativeBias": (lambda *x: biased(x, RelativeBias(x[3], 128)), [table], (1.25, 1.4)),
    }
    for backward in False, True:
        calls = {
            name: peers.as_call(f, inputs + more, backward) for name, (f, more, _) in cases.items()
        }
        calls[""] = peers.as_call(peers.ours(256), inputs, backward)
        check_agreement({name: calls[name] for name in ("", "Ranges that spell it")})
        times = time_calls(calls, seconds=6)
        for name, (_, _, most) in cases.items():
            case = f"{name}, against window 256, {peers.pass_name(backward)}"
            yield cost(case, times[name], times[""], at_most=most[backward])

    lengths = (300, 3000) if quick else (4096, 40_960)
    times = time_calls(
        {str(n): peers.as_call(sinks, peers.random_inputs(n, 4), True) for n in lengths}
    )
    case = f"4 first tokens and a window, {lengths[1]:,} against {lengths[0]} tokens"
    yield cost(f"{case}, forward and backward", *reversed(times.values()), at_most=12)


def spelled(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    own = torch.arange(query.shape[2])[:, None]
    return longattn.attention(query, key, value, Ranges(own - 256, own + 257))


def sinks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    pattern = Ranges.first_and_window(4, 255, query.shape[2], key.shape[2])
    return longattn.attention(query, key, value, pattern)


def biased(inputs: tuple[Tensor, ...], bias: Alibi | RelativeBias) -> Tensor:
    return longattn.attention(inputs[0], inputs[1], inputs[2], WINDOW, bias=bias)
