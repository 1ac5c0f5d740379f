"""ONNX Runtime: its fused GroupQueryAttention, and a graph of its products over chunks."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Call
from harness.native import c_library
from onnx import helper, numpy_helper
from torch import Tensor

from runtimes.problem import Problem

_MICROSOFT = "com.microsoft"
_sessions: dict[bytes, Any] = {}  # Layers of one shape share a session, and so a thread pool.
Arrays = dict[str, Any]


def contenders(problem: Problem) -> Iterator[tuple[str, Call]]:
    _, name = _onnxruntime()
    if problem.right == 0:
        note = "" if problem.query.dtype == torch.float32 else " (float16)"
        yield f"{name} GroupQueryAttention{note}", _grouped(problem)
    for size in () if problem.decodes else (64, 128):
        yield f"{name} in chunks of {size}", _chunked(problem, size)


def _grouped(problem: Problem) -> Call:
    heads, key_heads, _, keys, _ = problem.sizes
    dtype = torch.float32 if problem.query.dtype == torch.float32 else torch.float16
    inputs = {name: x[None] for name, x in zip("qkv", problem.newest(dtype), strict=True)}
    caches = [x.to(dtype, copy=True).numpy() for x in (problem.key, problem.value)]
    outputs = {"out": np.empty_like(inputs["q"]), "present_k": caches[0], "present_v": caches[1]}
    inputs |= {"past_k": caches[0], "past_v": caches[1]}
    inputs |= {"last": np.array([keys - 1], np.int32), "total": np.array([keys], np.int32)}
    node = helper.make_node(
        "GroupQueryAttention",
        list(inputs),
        list(outputs),
        domain=_MICROSOFT,
        num_heads=heads,
        kv_num_heads=key_heads,
        local_window_size=-1 if problem.left is None else problem.left + 1,
    )
    return _bound([node], inputs, outputs, {}, problem.heads_first(outputs["out"]))


def _chunked(problem: Problem, size: int) -> Call:
    inputs = dict(zip("qkv", problem.in_float32(), strict=True))
    nodes: list[Any] = []
    constants: Arrays = {"axis": np.array([2])}
    parts = []

    def add(operator: str, *operands: str | Any, **attributes: Any) -> str:
        """An operand is a value's name, or a constant."""
        names = [x if isinstance(x, str) else f"c{len(nodes)}_{n}" for n, x in enumerate(operands)]
        constants.update((n, x) for n, x in zip(names, operands, strict=True) if n is not x)
        nodes.append(helper.make_node(operator, names, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for rows, columns in problem.chunks(size):
        query, key, value = (
            add("Slice", name, np.array([part.start]), np.array([part.stop]), "axis")
            for name, part in zip("qkv", (rows, columns, columns), strict=True)
        )
        scale = problem.query.shape[3] ** -0.5
        scores = add("FusedMatMul", query, key, transB=1, alpha=scale, domain=_MICROSOFT)
        weights = add("Softmax", add("Add", scores, problem.mask(rows, columns).numpy()))
        parts.append(add("MatMul", weights, value))
    outputs = {add("Concat", *parts, axis=2): (out := np.empty_like(inputs["q"]))}
    return _bound(nodes, inputs, outputs, constants, torch.from_numpy(out))


@functools.cache
def _onnxruntime() -> tuple[Any, str]:
    """Return the package and its name in a race. It chooses its kernels in the first product."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    held = os.environ.get("LONGATTN_CPU_TARGET") == "avx2"
    cpuid = c_library(Path(__file__).with_name("hide_avx512.c")) if held else None
    refused = cpuid and cpuid.hide()
    import onnxruntime

    if cpuid:
        x = np.ones((8, 8), np.float32)
        product = _model([helper.make_node("MatMul", ["x", "x"], ["y"])], {"x": x}, {"y": x}, {})
        onnxruntime.InferenceSession(product).run(None, {"x": x})
        cpuid.reveal()
    return onnxruntime, "ONNX Runtime (not held to AVX2)" if refused else "ONNX Runtime"


def _model(nodes: list[Any], inputs: Arrays, outputs: Arrays, constants: Arrays) -> bytes:
    def described(arrays: Arrays) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    fixed = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "peer", described(inputs), described(outputs), fixed)
    sets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    return bytes(helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString())


def _bound(
    nodes: list[Any], inputs: Arrays, outputs: Arrays, constants: Arrays, result: Tensor
) -> Call:
    """Return a call that runs a graph in place on these arrays."""
    (onnxruntime, _), model = _onnxruntime(), _model(nodes, inputs, outputs, constants)
    if model not in _sessions:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        _sessions[model] = onnxruntime.InferenceSession(model, options)
    session = _sessions[model]
    binding = session.io_binding()
    for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

    def run(_alive: object = (inputs, outputs)) -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return run
