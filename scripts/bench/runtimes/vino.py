"""OpenVINO: its SDPA over chunks, and the PagedAttention that OpenVINO GenAI serves with."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Call
from torch import Tensor

from runtimes.problem import Problem

_PAGE = 32


def contenders(problem: Problem) -> Iterator[tuple[str, Call]]:
    if problem.right == 0:
        _, cache = _precisions(problem.query.dtype)
        note = " (float16 cache)" if cache == "f16" else ""
        yield f"OpenVINO PagedAttention{note}", _paged(problem)
    for size in () if problem.decodes else (128, 256) if problem.left is None else (64, 128):
        yield f"OpenVINO SDPA in chunks of {size}", _chunked(problem, size)


@functools.cache
def _openvino() -> tuple[Any, Any, Any]:
    """Return the package, its operators and a core."""
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It sends telemetry.
    import openvino
    import openvino.opset13

    return openvino, openvino.opset13, openvino.Core()


def _precisions(dtype: torch.dtype) -> tuple[str, str]:
    """Return that of the arithmetic, and that of the cache."""
    if dtype == torch.float32:
        return "f32", "f32"
    native = "BF16" in _openvino()[2].get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ("bf16", "bf16") if native else ("f32", "f16")


def _compile(result: Any, parameters: list[Any], dtype: torch.dtype) -> Any:
    (ov, _, core), (arithmetic, cache) = _openvino(), _precisions(dtype)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    precisions = {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": cache}
    return core.compile_model(ov.Model([result], parameters), "CPU", settings | precisions)


def _bound(compiled: Any, inputs: list[Any], view: Callable[[Any], Tensor]) -> Call:
    ov, request = _openvino()[0], compiled.create_infer_request()
    for n, x in enumerate(inputs):
        request.set_input_tensor(n, x if isinstance(x, ov.Tensor) else ov.Tensor(x))

    def run() -> Tensor:
        request.infer(share_outputs=True)
        return view(request.get_output_tensor(0).data)

    return run


def _chunked(problem: Problem, size: int) -> Call:
    op, inputs = _openvino()[1], problem.in_float32()
    parameters, parts = [op.parameter(x.shape, np.float32) for x in inputs], []
    for rows, columns in problem.chunks(size):
        pairs = zip(parameters, (rows, columns, columns), strict=True)
        operands = [op.slice(x, [part.start], [part.stop], [1], [2]) for x, part in pairs]
        mask = op.constant(problem.mask(rows, columns)[None, None].numpy())
        parts.append(op.scaled_dot_product_attention(*operands, mask))
    return _bound(
        _compile(op.concat(parts, 2), parameters, problem.query.dtype), inputs, torch.from_numpy
    )


def _paged(problem: Problem) -> Call:
    (heads, key_heads, queries, keys, size), dtype = problem.sizes, problem.query.dtype
    compiled, pages = _paged_model(heads, key_heads, size, problem.left, dtype), keys // _PAGE
    caches = []
    for port, rows in zip(compiled.inputs[3:5], (problem.key, problem.value), strict=True):
        shape = [pages, *(axis.get_length() for axis in list(port.partial_shape)[1:])]
        caches.append(_openvino()[0].Tensor(port.element_type, shape))
        rows = rows[0].unflatten(1, (pages, _PAGE)).transpose(0, 1).contiguous()
        rows = rows.half() if _precisions(dtype)[1] == "f16" else rows
        ctypes.memmove(caches[-1].data.ctypes.data, rows.data_ptr(), rows.nbytes)
    tables = [keys - queries], [0, queries], list(range(pages)), [0, pages], keys
    inputs = [*problem.newest(torch.float32), *caches, *(np.array(x, np.int32) for x in tables)]
    return _bound(compiled, inputs, problem.heads_first)


@functools.cache
def _paged_model(
    heads: int, key_heads: int, size: int, left: int | None, dtype: torch.dtype
) -> Any:
    """This operator's list of inputs changes between releases: bench.txt pins one."""
    ov, op, _ = _openvino()
    parameters = [op.parameter([-1, n * size], np.float32) for n in (heads, key_heads, key_heads)]
    parameters += [
        op.parameter([-1] * 4, ov.Type.dynamic, f"{x}_cache.0") for x in ("key", "value")
    ]
    parameters += [op.parameter([-1], np.int32) for _ in range(4)]
    longest = op.parameter([], np.int32)
    floats, integers, zero = np.zeros(0, np.float32), np.zeros(0, np.int32), np.int32(0)
    before = [np.float32(size**-0.5), np.int32(0 if left is None else left + 1), floats]
    unused = [zero, integers, integers, floats, floats, zero, zero, floats.reshape(0, 0, 0, 0)]
    unused += [zero, integers, integers, integers, integers, np.zeros(0, np.uint8), integers]
    first, last = ([op.constant(np.asarray(x)) for x in some] for some in (before, unused))
    node = ov.op._PagedAttentionExtension(
        [x.output(0) for x in (*parameters, *first, longest, *last)]
    )
    for x in "kv":
        node.get_rt_info()[f"num_{x}_heads"], node.get_rt_info()[f"{x}_head_size"] = key_heads, size
    return _compile(node.output(0), [*parameters, longest], dtype)
