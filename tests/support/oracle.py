"""Dense masked attention in float64, and the comparison of `longattn.attention` with it."""

import contextlib
import math

import torch

import longattn
from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
_WORD = 2**32 - 1


def visible(pattern, shape, key_mask=None, global_mask=None, segment_ids=None, q_offset=None):
    """Return the bool mask of shape (batch, heads, queries, keys) that the options describe."""
    _, _, queries, keys = shape
    q_offset = keys - queries if q_offset is None else q_offset
    own = slice(q_offset, q_offset + queries)
    mask = pattern.to_dense(queries, keys, q_offset=q_offset).expand(shape)
    if global_mask is not None:
        marked = global_mask.bool()
        if key_mask is not None:  # Past the first 64, marked padding is ordinary padding.
            marked = marked & (key_mask.bool() | ((marked & ~key_mask.bool()).cumsum(1) <= 64))
        mask = mask | marked[:, None, own, None] | marked[:, None, None]
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids[:, own], segment_ids)
        mask = mask & (pair[0][:, None, :, None] == pair[1][:, None, None])
    if key_mask is not None:
        mask = mask & key_mask.bool()[:, None, None]
    return mask


def attention(
    query, key, value, pattern, *, scale=None, softcap=None, sinks=None, dropout=None, **masks
):
    """Return the output and log-sum-exp in the inputs' dtype. `dropout` multiplies the weights."""
    mask = visible(pattern, (*query.shape[:3], key.shape[2]), **masks)
    if masks.get("key_mask") is not None:
        padded = ~masks["key_mask"].bool()[:, None, :, None]
        key, value = key.masked_fill(padded, 0), value.masked_fill(padded, 0)
    group = query.shape[1] // max(key.shape[1], 1)
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    extra = scores.new_full((*scores.shape[:3], 1), -math.inf)
    if sinks is not None:
        extra = sinks.to(scores.dtype)[:, None, None].expand_as(extra)
    scores = torch.cat([scores.masked_fill(~mask, -math.inf), extra], dim=-1)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., :-1]
    if dropout is not None:
        weights = weights * dropout.to(weights.dtype)
    return weights @ value, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def dropout_factors(seed, shape, p):
    """Return what the hash in `longattn._spec` multiplies each weight by."""

    def mix(x):
        for shift, multiplier in zip((16, 15), DROPOUT_MIX, strict=True):
            x = x & _WORD
            x = (x ^ x >> shift) * multiplier & _WORD
        return x ^ x >> 16

    batch, heads, queries, keys = shape
    stream = torch.arange(batch * heads).view(batch, heads, 1, 1) * DROPOUT_STREAM
    rows = mix(mix((seed & _WORD) + stream) + torch.arange(queries)[:, None])
    columns = mix(mix((seed >> 32) + stream) + torch.arange(keys))
    return (mix(rows ^ columns) >= int(p * 2**32)).double() / (1 - p)


@contextlib.contextmanager
def poisoned():
    """Make torch fill new tensors with NaN, which shows any element that a kernel leaves out."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warn_only)


def inputs(
    queries, keys=None, *, batch=1, heads=2, key_heads=None, size=16, value_size=None,
    dtype=torch.float32, device="cpu", seed=0,
):  # fmt: skip
    """Return random query, key and value."""
    keys, key_heads = queries if keys is None else keys, heads if key_heads is None else key_heads
    generator = torch.Generator().manual_seed(seed)
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(batch, *shape, generator=generator).to(device, dtype) for shape in shapes]


def assert_close(name, ours, exact, plain, dtype):
    """Allow twice plain PyTorch's own error in this dtype, plus a floor for rounding."""
    ours, exact, plain = (x.detach().cpu().double() for x in (ours, exact, plain))
    assert ours.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(ours[~finite], exact[~finite]), f"{name} differs where it is infinite"
    if finite.any():
        ours, exact, plain = ours[finite], exact[finite], plain[finite]
        roundings = 16 if dtype == torch.float32 else 2
        floor = roundings * torch.finfo(dtype).eps * max(exact.abs().max().item(), 1)
        allowed = 2 * (plain - exact).abs().max().item() + floor
        error = (ours - exact).abs().max().item()
        assert error <= allowed, f"{name} is off by {error:.3g}, more than {allowed:.3g}"


def check(query, key, value, pattern, *, dropout=None, backward=True, **options):
    """Assert that the output, the log-sum-exp and every gradient match the oracle.

    Tensors in `options` are moved to the inputs' device. With `dropout_p`, the call is made after
    `torch.manual_seed(0)`, and `dropout` gives the factors unless they follow from the hash.
    """
    dtype, device, sinks = query.dtype, query.device, options.pop("sinks", None)
    leaves = [query, key, value, *([] if sinks is None else [sinks.to(device)])]
    generator = torch.Generator().manual_seed(1)
    grad_out = torch.randn(*query.shape[:3], value.shape[3], generator=generator).to(dtype)
    grad_lse = torch.randn(query.shape[:3], generator=generator)

    def run(function, leaves, **options):
        leaves = [x.detach().requires_grad_(backward) for x in leaves]
        sinks = leaves[3] if len(leaves) == 4 else None
        out, lse = function(*leaves[:3], pattern, sinks=sinks, **options)
        if not backward:
            return [out, lse]
        grads = torch.autograd.grad([out, lse], leaves, [grad_out.to(out), grad_lse.to(lse)])
        return [out, lse, *grads]

    torch.manual_seed(0)
    with poisoned():
        ours = run(longattn.attention, leaves, return_lse=True, **_moved(options, device))
    assert [x.dtype for x in ours[:2]] == [dtype, torch.float32]

    options = _moved(options, "cpu")
    if (p := options.pop("dropout_p", 0)) and dropout is None:
        torch.manual_seed(0)
        seed = torch.randint(2**63 - 1, (1,), device=device).item()
        dropout = dropout_factors(seed, (*query.shape[:3], key.shape[2]), p)
    exact = run(attention, [x.cpu().double() for x in leaves], dropout=dropout, **options)
    plain = run(attention, [x.cpu() for x in leaves], dropout=dropout, **options)
    names = ["out", "lse", "grad_query", "grad_key", "grad_value", "grad_sinks"][: len(ours)]
    for name, *results in zip(names, ours, exact, plain, strict=True):
        assert_close(name, *results, dtype)
    return ours


def _moved(options, device):
    def move(value):
        if isinstance(value, tuple):
            return tuple(map(move, value))
        return value.to(device) if isinstance(value, torch.Tensor) else value

    return {name: move(value) for name, value in options.items()}


def assert_repeatable(run):
    """The results of `run()` have the same bits at any thread count."""
    before = torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run())
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))
