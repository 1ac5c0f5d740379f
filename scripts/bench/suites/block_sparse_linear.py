"""`block_sparse_linear` beside torch's BSR, CSR and dense products, in float32."""

import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence

import torch
from harness import OURS, Call, Figure, amount, race, speedup
from torch.nn.functional import linear

import longattn

SHAPES = ((128, 768), (1024, 1024))
BLOCKS = (8, 16, 32)
DENSITIES = (0.05, 0.15, 0.2)
PEERS = ("BSR", "CSR", "dense")

#: Rows, the weight's shape, the block size and the density.
Case = tuple[int, tuple[int, int], int, float]


def run(quick: bool) -> Iterator[Figure]:
    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
    few = list(itertools.product((1, 8), SHAPES, BLOCKS, DENSITIES))
    many = list(itertools.product((512,), SHAPES[1:], BLOCKS, DENSITIES[::2]))
    if quick:
        few, many = few[::18], many[:1]
    results = {case: measure(case) for case in few + many}
    yield summary(f"1 and 8 rows, geometric mean of {len(few)}", [results[case] for case in few])
    for (rows, shape, block, density), times in results.items():
        case = f"{rows} x weight {shape[0]}x{shape[1]}, block {block}, density {density}"
        yield dataclasses.replace(speedup(case, times), minor=rows < 512 or block != 16)


def summary(case: str, results: Sequence[dict[str, float]]) -> Figure:
    """Compare with whichever peer is the fastest in each case, and list each peer's own mean."""

    def mean(peers: Sequence[str]) -> float:
        ratios = (min(times[peer] for peer in peers) / times[OURS] for times in results)
        return statistics.geometric_mean(ratios)

    detail = "; ".join(f"{mean([peer]):.2f}x {peer}" for peer in PEERS)
    return amount(case, mean(PEERS), "x as fast", detail, at_least=1)


def measure(case: Case) -> dict[str, float]:
    """Time each sparse peer in both of its spellings, and keep the better."""
    rows, shape, block, density = case
    dense = pruned_weight(shape, block, density)
    bsr, x = dense.to_sparse_bsr(block), torch.randn(rows, shape[1])
    calls: dict[tuple[str, str], Call] = {
        (OURS, ""): lambda: longattn.block_sparse_linear(x, bsr),
        ("dense", "linear"): lambda: linear(x, dense),
    }
    columns = x.T.contiguous()
    for name, weight in ("BSR", bsr), ("CSR", dense.to_sparse_csr()):
        calls[name, "linear"] = lambda weight=weight: linear(x, weight)  # type: ignore[misc]
        calls[name, "matmul"] = lambda weight=weight: (weight @ columns).T  # type: ignore[misc]
    times = race({key: call for key, call in calls.items() if is_supported(call)}, seconds=0.5)
    return {
        name: min((time for key, time in times.items() if key[0] == name), default=torch.inf)
        for name in (OURS, *PEERS)
    }


def is_supported(call: Call) -> bool:
    """torch has no BSR product on a CPU without MKL."""
    try:
        call()
    except RuntimeError as error:
        if "MKL" not in str(error):
            raise
        return False
    return True


def pruned_weight(shape: tuple[int, int], block: int, density: float) -> torch.Tensor:
    grid = shape[0] // block, shape[1] // block
    kept = torch.randperm(grid[0] * grid[1]).view(grid) < round(density * grid[0] * grid[1])
    return torch.randn(shape) * kept.repeat_interleave(block, 0).repeat_interleave(block, 1)
