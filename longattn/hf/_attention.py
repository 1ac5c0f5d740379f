"""The attention function: turn a model's call into one of `longattn.attention`."""

import math
from typing import Any, NamedTuple

import torch

import longattn
from longattn._spec.limits import MAX_HEAD_SIZE
from longattn.hf._documents import documents_of, restarted, stamp
from longattn.hf._errors import refusal
from longattn.hf._mask import Mask
from longattn.hf._parts import Part, both_ids
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops._memo import version
from longattn.ops._tracing import frozen, recheck

# What a tokenizer or a chat template returns on request, beside the model's inputs.
_TOKENIZER_OUTPUTS = frozenset(
    {
        "assistant_masks",
        "length",
        "num_truncated_tokens",
        "offset_mapping",
        "overflow_to_sample_mapping",
        "overflowing_tokens",
        "special_tokens_mask",
    }
)
# Models pass every keyword of their own call down to attention. These change nothing there.
# Any other keyword may, so it is refused unless it is None.
_INERT_KEYWORDS = _TOKENIZER_OUTPUTS | frozenset(
    {
        "cache_position",
        "deterministic",
        "input_ids",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)


class Picks(NamedTuple):
    """Stands for the mask in a layer that picks its keys. Its indexer has kept documents apart."""

    pattern: longattn.Select
    key_mask: torch.Tensor | None = None
    q_offset: torch.Tensor | None = None


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | Picks | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Serve transformers' `AttentionInterface`; return (batch, queries, heads, dim) and no weights.

    As in eager attention, the mask decides what a query sees. `sliding_window` and `is_causal`
    repeat it for back ends that take no mask, and models disagree on how the former counts.
    `s_aux` is a sink for each head, and `sinks` one for each head and query.
    """
    _check_options(module, query, value, output_attentions, others)
    mask, bias, bounds = attention_mask, position_bias, (cu_seq_lens_q, cu_seq_lens_k)
    if block_indices is not None and not isinstance(mask, Picks):
        raise refusal(
            f"block_indices from {type(module).__name__}, which come without the padding",
            "Call longattn.hf.patch(model).",
        )
    if isinstance(mask, Mask) and mask.is_dense():
        mask = mask.dense()
    if isinstance(mask, torch.Tensor):
        added = _as_bias(mask, query)
        bias, mask = added if bias is None else bias + added, _unmasked(query, key)
        if indices is not None:  # The mask was made from them.
            mask = Picks(longattn.Select(indices[:, None]))
    elif indices is not None and not isinstance(mask, Picks):
        raise refusal(f"indices without their mask, passed to {type(module).__name__}")
    elif mask is None:
        _check_not_causal(module, query, is_causal)
        mask = _unmasked(query, key)

    options: Any = {"scale": scaling, "dropout_p": dropout, "softcap": softcap, "bias": bias}
    options["return_lse"] = True
    if isinstance(mask, Picks):
        calls = [mask._asdict()]
    else:
        mask = _fitted(mask, query, key)
        calls = [_call(mask, n, bounds, query, key) for n in range(len(mask.parts))]
    calls[0]["sinks"] = s_aux
    found = [longattn.attention(query, key, value, **x, **options) for x in calls]
    output, lse = found[0] if len(found) == 1 else longattn.merge(*zip(*found, strict=True))
    if sinks is not None:
        output = (output * torch.sigmoid(lse[..., None] - sinks)).to(output.dtype)
    # Some models call `view` on the result. This copies only if the query was head-major.
    return output.transpose(1, 2).contiguous(), None


def _check_options(
    module: torch.nn.Module,
    query: torch.Tensor,
    value: torch.Tensor,
    output_attentions: bool | None,
    others: dict[str, Any],
) -> None:
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions:
        raise refusal(
            "output_attentions=True, because the weights are never stored",
            'Call model.set_attn_implementation("eager") to see them.',
        )
    for name, given in others.items():
        if given is not None and name not in _INERT_KEYWORDS:
            raise refusal(f"the option {name}, passed to {type(module).__name__}")
    if query.shape[3] > MAX_HEAD_SIZE or value.shape[3] > MAX_HEAD_SIZE:
        raise refusal(f"heads wider than {MAX_HEAD_SIZE}, as those of {type(module).__name__} are")
    if query.dtype == torch.float64:
        raise refusal("float64", "Call model.float(), or load the model without longattn.")


def _check_not_causal(module: torch.nn.Module, query: torch.Tensor, is_causal: bool | None) -> None:
    """Without a mask, eager attention sees every key, and the other back ends obey the flag."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if is_causal and frozen(query.shape[2], "the number of new tokens") > 1:
        raise refusal(f"is_causal=True without a mask, from {type(module).__name__}")


def _unmasked(query: torch.Tensor, key: torch.Tensor) -> Mask:
    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    return Mask(shape, (Part(),), None, query.dtype, query.device)


def _as_bias(mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    if mask.dim() != 4 or not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise refusal(
            f"a ready-made attention_mask of shape {tuple(mask.shape)} and dtype {mask.dtype}, "
            "which is not (batch, heads, queries, keys) and either bool or additive"
        )
    mask = mask.to(query.device)
    return torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask


def _fitted(mask: Mask, query: torch.Tensor, key: torch.Tensor) -> Mask:
    by_key = all(part.hides_nothing() for part in mask.parts)
    if by_key and mask.key_mask is None:
        return mask
    # Eager attention broadcasts a single row.
    rows = mask.shape[2] == query.shape[2]
    rows = rows | (mask.shape[2] == 1) if by_key else rows
    fits = rows & (mask.shape[3] == key.shape[2])
    recheck(fits, "attention_mask must cover the cached tokens and the new ones")
    if fits:
        return mask
    # Eager attention gets no mask for fewer keys than a two-sided window reaches, and some layers
    # then bring more keys.
    left, right, _, _, ids, _ = mask.parts[0]
    if left and right and mask.shape[3] < min(left, right) and mask.key_mask is ids is None:
        return _unmasked(query, key)
    raise refusal(
        f"a mask for {mask.shape[2]} queries and {mask.shape[3]} keys in a layer that has "
        f"{query.shape[2]} and {key.shape[2]}",
        "Check that attention_mask covers the cached tokens and the new ones.",
    )


def _call(
    mask: Mask, number: int, bounds: tuple[Any, Any], query: torch.Tensor, key: torch.Tensor
) -> dict[str, Any]:
    """Return the options for one part of a mask. Documents are prepared once for all layers."""
    part = mask.parts[number]
    split = bounds[0] is not None or bounds[1] is not None
    shares = (split or part.ids is not None) and way_down(query) != DISPATCHED
    sizes = query.shape[::2], key.shape[2]
    name = (number, query.device, sizes, *map(stamp, bounds)) if shares else None
    if shares and name in mask.shared:
        call, _, copies = mask.shared[name]
        for now, then in copies:
            torch._assert_async((now == then).all(), "cu_seq_lens changed, so make a new mask")
        return call.copy()
    ids = part.ids
    if ids is not None:
        ids = _per_sample(ids[0], query), _per_sample(ids[1], query)
    if split:
        documents = documents_of(*bounds, query, key)
        part, ids = restarted(part, mask, documents), both_ids(ids, (documents, documents))
    call = {"pattern": part.pattern(query.device), "q_offset": part.q_offset}
    real = None if mask.key_mask is None else _per_sample(mask.key_mask, query)
    if not shares:
        return call | {"key_mask": real, "segment_ids": ids}
    call["masks"] = longattn.Masks(real, None, ids, queries=query.shape[2], q_offset=part.q_offset)
    copies = [(x, x.clone()) for x in bounds if split and not x.is_cpu and version(x) is None]
    mask.shared[name] = call, bounds, copies  # Their ids stay theirs while they live.
    return call.copy()


def _per_sample(rows: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Give each sample a row, on the layer's device: a model may be spread over several."""
    rows = rows.to(query.device)
    return rows.expand(query.shape[0], -1) if rows.shape[0] == 1 else rows
