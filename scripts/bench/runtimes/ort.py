"""ONNX Runtime: its fused GroupQueryAttention, and a graph of its products over chunks."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from harness import Call
from onnx import helper, numpy_helper
from torch import Tensor

from runtimes.problem import Problem

_MICROSOFT = "com.microsoft"
_sessions: dict[bytes, Any] = {}  # Layers of one shape share a session, and so a thread pool.
Arrays = dict[str, Any]


def contenders(problem: Problem) -> Iterator[tuple[str, Call]]:
    if problem.right == 0:
        note = "" if problem.query.dtype == torch.float32 else " (float16)"
        yield f"ONNX Runtime GroupQueryAttention{note}", _grouped(problem)
    for size in () if problem.decodes else (64, 128):
        yield f"ONNX Runtime in chunks of {size}", _chunked(problem, size)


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


def _bound(
    nodes: list[Any], inputs: Arrays, outputs: Arrays, constants: Arrays, result: Tensor
) -> Call:
    """Return a call that runs a graph in place on these arrays."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def described(arrays: Arrays) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    fixed = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "peer", described(inputs), described(outputs), fixed)
    sets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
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
