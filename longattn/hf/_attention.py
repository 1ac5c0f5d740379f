"""The attention function: turn a model's call into one of `longattn.attention`."""

from typing import Any

import torch

import longattn
from longattn.hf._errors import refusal
from longattn.hf._mask import Mask
from longattn.ops._dispatch import DISPATCHED, way_down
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
        "token_type_ids",
        "use_cache",
    }
)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Serve transformers' `AttentionInterface`; return (batch, queries, heads, dim) and no weights.

    As in eager attention, the mask decides what a query sees. `sliding_window` and `is_causal`
    repeat it for back ends that take no mask, and models disagree on how the former counts.
    """
    _check_options(module, output_attentions, others)
    if attention_mask is None:
        mask = _unmasked(module, query, key, is_causal, sliding_window)
    else:
        mask = _checked(attention_mask, query, key)
    output = longattn.attention(
        query,
        key,
        value,
        longattn.Window(mask.left, mask.right),
        scale=scaling,
        q_offset=mask.q_offset,
        dropout_p=dropout,
        softcap=softcap,
        sinks=s_aux,
        **_token_masks(mask, (cu_seq_lens_q, cu_seq_lens_k), query, key),
    )
    # Some models call `view` on the result. This copies only if the query was head-major.
    return output.transpose(1, 2).contiguous(), None


def _check_options(
    module: torch.nn.Module, output_attentions: bool | None, others: dict[str, Any]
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
            raise refusal(
                f"the option {name}, passed to {type(module).__name__}",
                'If you passed it, leave it out. Otherwise use attn_implementation="eager".',
            )


def _unmasked(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    is_causal: bool | None,
    sliding_window: int | None,
) -> Mask:
    """Serve a model that built no mask, in the cases where transformers' back ends agree."""
    batch, _, queries, _ = query.shape
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if is_causal and frozen(queries, "the number of new tokens") > 1:
        raise refusal(f"is_causal=True without a mask, from {type(module).__name__}")
    if sliding_window is not None:
        raise refusal(
            f"sliding_window={sliding_window} without a mask, from {type(module).__name__}"
        )
    return Mask((batch, 1, queries, key.shape[2]), None, None, 0, None, None)


def _checked(mask: Mask | torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> Mask:
    if not isinstance(mask, Mask):
        raise refusal(
            f"a ready-made attention_mask of shape {tuple(mask.shape)}",
            "Pass a (batch, length) mask for padding, or position_ids for packed sequences. "
            'If the model made this mask itself, use attn_implementation="sdpa" or "eager".',
        )
    sizes = (query.shape[2], key.shape[2])
    hides_nothing = all(
        part is None for part in (mask.left, mask.right, mask.key_mask, mask.segment_ids)
    )
    if hides_nothing:
        return mask
    fits = (mask.shape[2] == sizes[0]) & (mask.shape[3] == sizes[1])
    recheck(fits, "attention_mask must cover the cached tokens and the new ones")
    if not fits:
        raise refusal(
            f"a mask for {mask.shape[2]} queries and {mask.shape[3]} keys in a layer that has "
            f"{sizes[0]} and {sizes[1]}",
            "Check that attention_mask covers the cached tokens and the new ones.",
        )
    return mask


def _token_masks(
    mask: Mask, bounds: tuple[Any, Any], query: torch.Tensor, key: torch.Tensor
) -> dict[str, Any]:
    """Return the options for padding and documents. Documents are prepared once for all layers."""
    split = bounds[0] is not None or bounds[1] is not None
    shares = (split or mask.segment_ids is not None) and way_down(query) != DISPATCHED
    name = (query.device, query.shape[::2], key.shape[2], *map(id, bounds)) if shares else None
    if shares and name in mask.shared:
        return {"masks": mask.shared[name][0]}
    ids = _per_sample(mask.segment_ids, query)
    if split:
        documents = _documents(*bounds, query, key)
        # Both numberings only ever rise, so their sum changes wherever either does.
        ids = documents if ids is None else ids + documents
    options = {"key_mask": _per_sample(mask.key_mask, query), "segment_ids": ids}
    if not shares:
        return options
    masks = longattn.Masks(**options, queries=query.shape[2], q_offset=mask.q_offset)
    mask.shared[name] = masks, bounds  # Their ids stay theirs while they live.
    return {"masks": masks}


def _per_sample(rows: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
    """Give each sample a row, on the layer's device: a model may be spread over several."""
    if rows is None:
        return None
    rows = rows.to(query.device)
    return rows.expand(query.shape[0], -1) if rows.shape[0] == 1 else rows


def _documents(
    query_bounds: torch.Tensor | None,
    key_bounds: torch.Tensor | None,
    query: torch.Tensor,
    key: torch.Tensor,
) -> torch.Tensor:
    """Return (1, length) document numbers from cumulative document lengths."""
    batch, _, length, _ = query.shape
    if (
        query_bounds is None
        or key_bounds is None
        or not _split_one_row(query_bounds, key_bounds, query, key)
    ):
        raise refusal(
            f"cu_seq_lens_q={query_bounds} and cu_seq_lens_k={key_bounds} for a batch of {batch} "
            f"with {length} queries and {key.shape[2]} keys",
            "They must be equal, and rise from 0 to the length of one packed row with no cache.",
        )
    positions = torch.arange(length, device=query.device)
    return torch.bucketize(positions, query_bounds[1:].to(positions), right=True)[None]


def _split_one_row(
    bounds: torch.Tensor, key_bounds: torch.Tensor, query: torch.Tensor, key: torch.Tensor
) -> bool:
    if bounds.ndim != 1 or len(bounds) < 2 or key_bounds.shape != bounds.shape:
        return False
    batch, _, length, _ = query.shape
    rises = (bounds[0] == 0) & (bounds[-1] == length) & (bounds.diff() >= 0).all()
    fits = (batch == 1) & (key.shape[2] == length)
    holds = rises & (bounds == key_bounds).all() & fits
    rule = "cu_seq_lens_q and cu_seq_lens_k must be equal, and split one packed row"
    recheck(holds, rule)
    if bounds.is_cpu or not fits:
        return bool(holds)
    torch._assert_async(holds, rule)  # To read the answer would wait for the GPU.
    return True
