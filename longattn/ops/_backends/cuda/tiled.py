"""Launches tiled attention on CUDA. `interface.AttentionLauncher` is the contract."""

import functools
import os
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from longattn._spec.generations import ABSENT, ABSENT_BY_KEY, FIXED, GENERATIONS, Generation
from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures import GRAIN_BYTES, Signature
from longattn._spec.signatures import attention as signatures
from longattn._spec.signatures.attention import CUDA_SPLIT_ROWS, HIGH, LOW, SLOPE
from longattn.ops._backends.cuda._tensors import has_whole_grains, runs, waves
from longattn.ops._backends.interface import Inputs, line_sizes, widest
from longattn.ops._backends.launch import Arguments, launch
from longattn.runtime import _cuda

#: A launch aims for two blocks on each of an H100's multiprocessors. The number is the same for
#: every GPU, so the bits do not depend on it.
_BLOCKS = 264
_FEWEST_COLUMNS = 128  # Of a split.
_MANY_COLUMNS = 2048  # A block with fewer does not keep the GPU waiting for long.
#: Cuts are so many lists of mean length apart or more, and the slots of all have so many rows.
_LINES_PER_CUT, _MOST_CUT_ROWS = 4, 2**17
_WOVEN_ROWS = 2**16  # Twice what the blocks on an H100 hold.
_FEWEST_ROWS = 64  # Of a line, for a generation's own kernels, which multiply so many at once.
#: The settings that differ for queries and keys.
_SIDE = "lists", "indices", "lines", "order", "uneven"


def forward(arguments: Arguments) -> None:
    for run in _by_queries(arguments):
        _run(signatures.CUDA_TILED_FORWARD, run, ["out"], arguments["key"].shape[2])


def backward(arguments: Arguments) -> None:
    query, key, dilation = arguments["query"], arguments["key"], arguments["dilation"]
    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    if not (shared := arguments.get("shared", {})):
        shared["statistics"] = arguments["lse"].new_empty((batch, heads, queries, 2))
        launch(signatures.CUDA_TILED_STATISTICS, query, arguments | shared)
    own = arguments | shared
    for run in _by_queries(own):
        _run(signatures.CUDA_TILED_BACKWARD_QUERY, run, ["grad_query"], keys)
    for wave in waves(own) if "grad_bias" in own else ():
        for run in _by_queries(wave):
            launch(signatures.CUDA_TILED_BACKWARD_BIAS, query, run)

    if "by_key" in own:
        own = {name: x for name, x in own.items() if name not in _SIDE} | own["by_key"]()
    if "boxes" in own:
        own["hulls"] = _hulls(own["boxes"], keys)
    # Query heads with different dilations tile the keys differently, so no block can sum them.
    names, group = ["grad_key", "grad_value"], heads // key_heads
    apart = any(step != dilation[head - head % group] for head, step in enumerate(dilation))
    for name in names if apart else ():
        own[name] = key.new_empty((batch, heads, *own[name].shape[2:]))
    for run in _runs(own, *((dilation, heads) if apart else (dilation[::group], key_heads)), 1):
        _run(signatures.CUDA_TILED_BACKWARD_KEY, run, names, queries)
    for name in names if apart else ():
        arguments[name].copy_(own[name].unflatten(1, (key_heads, -1)).sum(2, dtype=torch.float32))


def circumstances(inputs: Inputs, given: Arguments) -> Hashable:
    """`readable` copies a tensor at an odd address, and then no pass is replayed."""
    query, key, value = inputs
    addresses = query.data_ptr() | key.data_ptr() | value.data_ptr()
    if "out" in given:
        addresses |= given["out"].data_ptr() | given["grad_out"].data_ptr()
    return addresses % GRAIN_BYTES == 0, generation(query.device)


def growth(settings: Arguments, inputs: Inputs) -> Hashable:
    _, key, value = inputs
    splits = key.shape[2] // _FEWEST_COLUMNS
    return splits, has_whole_grains(key), has_whole_grains(value)


def _by_queries(arguments: Arguments) -> Iterator[Arguments]:
    (_, heads, queries, _), fold = arguments["query"].shape, arguments["fold"]
    fold = 1 if queries * fold > MAX_LENGTH else fold
    return _runs(arguments, arguments["dilation"], heads, fold)


def _runs(
    arguments: Arguments, dilation: Sequence[int], heads: int, fold: int
) -> Iterator[Arguments]:
    """Yield a launch's arguments for each run of result heads that have the same dilation."""
    for first, count, step in runs(dilation, heads):
        run = {"first_head": first, "unit_count": count // fold, "dilation": step}
        yield arguments | run | {"fold": fold, "spread": 1, "cuts": 0, "woven": 1}


def _run(signature: Signature, run: Arguments, results: list[str], others: int) -> None:
    """Launch, with the `others` split where that keeps the GPU busy, and merge the splits."""
    first, suffix = run[results[0]], _suffix(signatures.CUDA_TILED_SIZES, run)
    lines, longest = line_sizes(run, first.shape[2], run["dilation"])
    columns = min(run["left"] + run["right"] + CUDA_SPLIT_ROWS, others // run["dilation"])
    slots = _spread(run, len(first) * run["unit_count"] * lines, longest * run["fold"], columns)
    if not slots and longest >= _FEWEST_ROWS and (own := _generation_for(signature, run)):
        run |= {"unit_count": run["unit_count"] * run["fold"]} | FIXED
        suffix = f"{_suffix(own.sizes, run)}_{own.architecture}"
    elif suffix == "_128" and results == ["out"] and first.dtype is not torch.float32:
        suffix += "_short" * (longest * run["fold"] <= signatures.CUDA_SHORT_ROWS)
    if not slots and columns >= _MANY_COLUMNS:
        slots = _even_out(run, len(first) * run["unit_count"], lines, longest * run["fold"])
    if not slots:
        launch(signature, first, run, suffix)
        return
    sums = [first.new_empty((slots, run[x].shape[3]), dtype=torch.float32) for x in results]
    if results == ["out"]:
        run["split_softmax"] = sums[0].new_empty((slots, 2))
    launch(signature, first, run | {"split_sums": sums[0], "split_value_sums": sums[-1]}, suffix)
    if results != ["out"]:
        del run["lse"]
    for name, parts in zip(results, sums, strict=True):
        launch(signatures.CUDA_TILED_MERGE, first, run | {"result": run[name], "split_sums": parts})


def _spread(run: Arguments, lines: int, rows: int, columns: int) -> int:
    """Set `spread`, if the launch would have few blocks. Return the slots that it needs."""
    spread = min(_BLOCKS // lines, columns // _FEWEST_COLUMNS)
    fewest = 1 if "lines" in run else -(-rows // CUDA_SPLIT_ROWS)  # Of a line's blocks.
    if spread < 2 * fewest or run["suspend"]:
        return 0
    run["spread"] = spread
    return lines * spread * min(rows, CUDA_SPLIT_ROWS)


def _even_out(run: Arguments, units: int, lines: int, rows: int) -> int:
    """Set `woven` for long lines, and `cuts` for uneven lists. Return the slots that they need."""
    if rows > CUDA_SPLIT_ROWS:
        bunches = -(-units * lines * rows // _WOVEN_ROWS)
        run["woven"] = -(-units * lines // bunches)
    cuts = min(lines // _LINES_PER_CUT, _MOST_CUT_ROWS // (units * max(rows, _FEWEST_ROWS)))
    run["cuts"] = cuts if cuts > 1 and run.get("uneven") else 0
    return units * run["cuts"] * rows


def _suffix(sizes: Sequence[int], run: Arguments) -> str:
    return next((f"_{size}" for size in sizes if size >= widest(run)), "_wide")


def _generation_for(signature: Signature, run: Arguments) -> Generation | None:
    """Return the device's generation, if it has a kernel for this launch."""
    absent = ABSENT_BY_KEY if signature is signatures.CUDA_TILED_BACKWARD_KEY else ABSENT
    own = generation(run["query"].device)
    serves = (
        own is not None
        and run["query"].dtype is not torch.float32
        and widest(run) <= own.sizes[-1]
        and not run["suspend"]
        and ("bias" not in run or run["bias_kind"] == SLOPE)
        and ("boxes" not in run or run["boxes"].shape[3] == 1)
        and run.keys().isdisjoint(absent)
    )
    return own if serves else None


@functools.cache
def generation(device: torch.device) -> Generation | None:
    """Return the generation whose kernels a device may use."""
    for each in GENERATIONS.values():
        if (wanted := os.environ.get(each.variable) or "1") not in ("0", "1"):
            raise ValueError(f"{each.variable} must be 0 or 1, got {wanted!r}.")
        if wanted == "1" and _cuda.probe(device.index or 0).capability == each.capability:
            return each
    return None


def _hulls(boxes: Tensor, keys: int) -> Tensor:
    """For each key and lap, return the first and the last query whose box could hold it."""
    own = (boxes[:1] if boxes.stride(0) == 0 else boxes).transpose(2, 3)
    reached, kept = own[..., HIGH].cummax(3).values, own[..., LOW].flip(3).cummin(3).values.flip(3)
    each = torch.arange(keys, dtype=torch.int32, device=boxes.device).repeat(*own.shape[:3], 1)
    first = torch.searchsorted(reached.contiguous(), each, out_int32=True)
    last = torch.searchsorted(kept.contiguous(), each, out_int32=True, right=True) - 1
    return torch.stack([first, last], -1).transpose(2, 3).expand(len(boxes), -1, -1, -1, -1)
