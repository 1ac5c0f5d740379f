"""The differentiable functions. Each spells out upstream's signature, which callers inspect."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from longattn.compat.flash_attn._arguments import BATCHED, layout, together
from longattn.compat.flash_attn._scoring import Results, Scoring, upstream_lse
from longattn.compat.flash_attn._varlen import Sequences


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Compute attention over (batch, length, heads, size). Key heads divide query heads.

    Query `i` has the position `c = i + keys - queries`. One that sees no key gives zeros.

    Args:
        causal: Hide the keys after `c`.
        window_size: (left, right) shows the keys from `c - left` to `c + right`. -1 is unbounded.
        softcap: If positive, turns a score s into `softcap * tanh(s / softcap)`.
        alibi_slopes: (heads,) or (batch, heads). Adds `-slope * abs(c - j)` to the score of key j.
        deterministic: Has no effect: both passes always are.
        return_attn_probs: Return the output, the log-sum-exp as (batch, heads, queries), and an
            empty tensor where upstream has one for debugging.
    """
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(_batched(q, k, v, scoring), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `kv` of (batch, length, 2, key_heads, size)."""
    layout(("batch", "length", "2", "heads", "size"), kv=kv)
    k, v = kv.unbind(2)
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(_batched(q, k, v, scoring), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `qkv` of (batch, length, 3, heads, size)."""
    layout(("batch", "length", "3", "heads", "size"), qkv=qkv)
    q, k, v = qkv.unbind(2)
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(_batched(q, k, v, scoring), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for each of some sequences that lie end to end in (total, heads, size).

    Sequence `s` has the queries from `cu_seqlens_q[s]` to below `cu_seqlens_q[s + 1]`, and its keys
    likewise. The log-sum-exp is (heads, total). With `block_table`, `k` and `v` are pages, as in
    `flash_attn_with_kvcache`, and there is no gradient.
    """
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    sequences = Sequences((q, k, v), cu_seqlens_q, cu_seqlens_k, table=block_table)
    return _returned(sequences.attend(scoring, max_seqlen_q, max_seqlen_k), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `kv` of (total, 2, key_heads, size)."""
    layout(("total", "2", "heads", "size"), kv=kv)
    k, v = kv.unbind(1)
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    sequences = Sequences((q, k, v), cu_seqlens_q, cu_seqlens_k)
    return _returned(sequences.attend(scoring, max_seqlen_q, max_seqlen_k), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `qkv` of (total, 3, heads, size)."""
    layout(("total", "3", "heads", "size"), qkv=qkv)
    q, k, v = qkv.unbind(1)
    scoring = Scoring.of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    sequences = Sequences((q, k, v), cu_seqlens, cu_seqlens)
    return _returned(sequences.attend(scoring, max_seqlen, max_seqlen), return_attn_probs)


def _batched(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Results:
    layout(BATCHED, q=q, k=k, v=v)
    together(q, k, v, batched=True)
    scoring.check_slopes(q, q.shape[0])
    return scoring.attend(q, k, v)


def _returned(results: Results, return_attn_probs: bool) -> Any:
    out, lse = results
    return (out, upstream_lse(lse), out.new_empty(0)) if return_attn_probs else out
