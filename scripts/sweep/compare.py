"""Compare a patched model with its eager twin: outputs, gradients and cached steps."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import tiny
import torch
import transformers
from exceptions import INPUTS, LEFT_PADDING_ONLY
from torch import Tensor

import longattn
import longattn.hf
from longattn.ops import _traversal

EQUAL, WRONG, REFUSED, FAILED, UNTESTED = "equal", "wrong", "refused", "failed", "untested"
#: Relative to a tensor's largest entry.
TOLERANCE = 2e-4
LENGTH = 37

Results = dict[str, Tensor]


class Verdict(NamedTuple):
    """`FAILED` is an error after `patch` took the model. `UNTESTED` is one of the eager model."""

    outcome: str
    detail: str = ""
    #: The patterns and biases that reached the kernels.
    forms: frozenset[str] = frozenset()


def judge(name: str) -> Verdict:
    try:
        eager = tiny.build(name)
    except Exception as error:
        return Verdict(UNTESTED, _brief(error))
    return judge_model(eager, INPUTS[name]() if name in INPUTS else None)


def judge_model(eager: Any, inputs: dict[str, Any] | None = None) -> Verdict:
    ours = copy.deepcopy(eager)
    try:
        longattn.hf.patch(ours)
    except TypeError as error:
        return Verdict(REFUSED, str(error))
    passed, forms, left_out = [], set(), []
    for case, run in _cases(eager, inputs):
        try:
            expected = run(eager)
        except Exception as error:  # Not every model packs, or has a static cache.
            left_out.append(_brief(error))
            continue
        try:
            actual, used = _watched(run, ours, keys_per_pick=0)
            # A tiny model's picks are gathered, and a real one's are often marked.
            again = [_watched(run, ours, LENGTH)[0]] if "select" in used else []
        except Exception as error:
            return Verdict(FAILED, f"{case}: {_brief(error)}")
        for results in actual, *again:
            if difference := _difference(results, expected):
                return Verdict(WRONG, f"{case}: {difference}")
        forms |= used
        passed.append(case if used else f"{case} (by stock's code)")
    if passed and not forms:
        return Verdict(FAILED, "patch took it, and no kernel ran")
    if not passed:
        return Verdict(UNTESTED, left_out[0] if left_out else "no inputs are known")
    if forms == {""} and inputs is None:
        return Verdict(UNTESTED, "no sparse layer ran")
    return Verdict(EQUAL, ", ".join(passed), frozenset(forms - {""}))


def _watched(
    run: Callable[[Any], Results], model: Any, keys_per_pick: int
) -> tuple[Results, set[str]]:
    """Also return the forms that reached the kernels."""
    with (
        mock.patch.multiple(_traversal, _KEYS_PER_PICK=keys_per_pick, _LEAST_MARKED_PICKS=1),
        mock.patch.object(longattn, "attention", wraps=longattn.attention) as calls,
    ):
        return run(model), {_form(*x.args[3:], **x.kwargs) for x in calls.call_args_list}


def _cases(model: Any, inputs: Any) -> Iterator[tuple[str, Callable[[Any], Results]]]:
    takes = inspect.signature(model.forward).parameters
    if inputs is not None:
        yield "own inputs", partial(_step, inputs=inputs)
        return
    generator = torch.Generator().manual_seed(0)
    if "input_ids" not in takes:
        if "pixel_values" in takes:
            pixels = torch.randn(2, 3, 32, 32, generator=generator)
            yield "images", partial(_step, inputs={"pixel_values": pixels})
        return
    ids = torch.randint(4, tiny.VOCABULARY, (2, LENGTH), generator=generator)
    extra = {"decoder_input_ids": ids[:, :9]} if "decoder_input_ids" in takes else {}
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [22]])
    batches = {
        side: {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()}
        for side, mask in (("right", real), ("left", real.flip(1)))
    }
    # Two images, or a prefix, for a model whose blocks of tokens see each other.
    names = [name for name in ("token_type_ids", "mm_token_type_ids") if name in takes]
    types = {}
    if names and "block_sequence_ids" in inspect.getsource(inspect.getmodule(type(model)) or Any):
        is_marked = torch.isin(torch.arange(LENGTH), torch.tensor([*range(16, 25), 30, 31, 32]))
        types = {names[-1]: is_marked.long().expand(2, -1)}
    for side, batch in batches.items():
        batch |= types
        rows = None if extra else batch["attention_mask"].bool()
        if side == "left" or model.config.model_type not in LEFT_PADDING_ONLY:
            yield f"{side} padding", partial(_step, inputs=batch | extra, rows=rows)
    if "position_ids" in takes and not extra:
        positions = torch.cat([torch.arange(n) for n in (13, 1, LENGTH - 14)])[None]
        packed = {"input_ids": ids[:1], "position_ids": positions, "use_cache": False}
        yield "packing", partial(_step, inputs=packed | {k: x[:1] for k, x in types.items()})
    if model.can_generate():
        yield "cache", partial(_generated, inputs=batches["left"])
        static = batches["left"] | {"cache_implementation": "static", "disable_compile": True}
        yield "static cache", partial(_generated, inputs=static)


def _step(model: Any, inputs: dict[str, Any], rows: Tensor | None = None) -> Results:
    model.zero_grad()
    torch.manual_seed(0)
    found = model(**copy.deepcopy(inputs))
    if isinstance(found, dict) and found.get("attention_mask") is not None:
        rows = found["attention_mask"].bool()  # An encoder of sound says which frames are real.
    found = found.values() if isinstance(found, dict) else found
    found = [y for x in found for y in (x if isinstance(x, tuple) else [x])]
    output = next(x for x in found if isinstance(x, Tensor) and x.is_floating_point())
    output = output if rows is None else output[rows]
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    (output * noise).sum().backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output.detach(), **gradients}


def _generated(model: Any, inputs: dict[str, Any]) -> Results:
    settings = transformers.GenerationConfig(
        min_new_tokens=7, max_new_tokens=7, output_logits=True, return_dict_in_generate=True
    )
    settings.update(decoder_start_token_id=2, pad_token_id=1)
    return {"output": torch.stack(model.generate(**inputs, generation_config=settings).logits)}


def _difference(actual: Results, expected: Results) -> str:
    """A key bias has no effect, so its gradient is noise: every gradient's scale has a floor."""
    scales = {name: float(x.abs().max()) for name, x in expected.items() if x.numel()}
    floor = max(scales.values()) / 100
    for name, scale in scales.items():
        error = float((actual.get(name, 0) - expected[name]).abs().max())
        if not error <= TOLERANCE * (scale if name == "output" else max(scale, floor)):
            return f"{name} is off by {error:.1e}, and its largest entry is {scale:.1e}"
    return ""


def _form(pattern: Any = None, bias: Any = None, **others: Any) -> str:
    if isinstance(bias, Tensor):
        return "tensor bias"
    if isinstance(pattern, longattn.Window):
        return "" if pattern.left is None else "window"
    return type(pattern).__name__.lower()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
