"""Dense masked attention in float64, and the comparison of `longattn.attention` with it."""

import contextlib
import math
from unittest import mock

import torch

import longattn
from longattn._linear import quick
from longattn._spec.dropout import DROPOUT_MIX, DROPOUT_STREAM
from longattn.ops._backends.cpu import _tensors

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
_WORD = 2**32 - 1


def offsets_of(shape, q_offset):
    """Return each query's offset, (batch, queries)."""
    batch, _, queries, keys = shape
    offsets = torch.as_tensor(keys - queries if q_offset is None else q_offset).long()
    return (offsets[:, None] if offsets.dim() == 1 else offsets).expand(batch, queries)


def visible(pattern, shape, key_mask=None, global_mask=None, segment_ids=None, q_offset=None):
    """Return the bool mask of shape (batch, heads, queries, keys) that the options describe."""
    _, heads, queries, keys = shape
    offsets, mask = offsets_of(shape, q_offset), torch.zeros(shape, dtype=torch.bool)
    for offset in offsets.unique().tolist():
        dense = pattern.to_dense(queries, keys, q_offset=offset)
        dense = dense.repeat_interleave(heads // dense.shape[1], 1) if dense.dim() == 4 else dense
        mask = torch.where((offsets == offset)[:, None, :, None], dense, mask)
    own = offsets + torch.arange(queries)
    is_key = (own >= 0) & (own < keys)

    def of_queries(tokens):
        return torch.cat([tokens, tokens.new_zeros(len(own), 1)], 1).gather(
            1, own.where(is_key, keys)
        )

    if global_mask is not None:
        marked = global_mask.bool()
        if key_mask is not None:  # Past the first 64, marked padding is ordinary padding.
            marked = marked & (key_mask.bool() | ((marked & ~key_mask.bool()).cumsum(1) <= 64))
        mask = mask | of_queries(marked)[:, None, :, None] | marked[:, None, None]
    if isinstance(segment_ids, tuple):
        mask = mask & (segment_ids[0][:, None, :, None] == segment_ids[1][:, None, None])
    elif segment_ids is not None:
        ids = segment_ids.long()
        mask = mask & ((of_queries(ids)[..., None] == ids[:, None]) & is_key[..., None])[:, None]
    if key_mask is not None:
        mask = mask & key_mask.bool()[:, None, None]
    return mask


def dense_bias(bias, shape, q_offset):
    if torch.is_tensor(bias):
        return bias
    distance = (
        torch.arange(shape[3]) - (offsets_of(shape, q_offset) + torch.arange(shape[2]))[..., None]
    )
    if isinstance(bias, longattn.Alibi):
        return -bias.slopes[..., None, None] * distance.abs()[:, None]
    return bias.table[:, (bias.origin + distance).clamp(0, bias.table.shape[1] - 1)].transpose(0, 1)


def bias_tensor(bias):
    return bias if torch.is_tensor(bias) else next(iter(vars(bias).values()))


def with_tensor(bias, tensor):
    """Return a bias of the same kind."""
    return tensor if torch.is_tensor(bias) else type(bias)(tensor, *[*vars(bias).values()][1:])


def attention(
    query, key, value, pattern, *, scale=None, softcap=None, sinks=None, bias=None, dropout=None,
    **masks,
):  # fmt: skip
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
    if bias is not None:
        scores = (scores + dense_bias(bias, mask.shape, masks.get("q_offset"))).to(scores.dtype)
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

    def new_tensor(shape, strides, dtype):  # The allocator of repeated calls fills nothing.
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    try:
        with (
            mock.patch.object(_tensors, "new_tensor", new_tensor),
            mock.patch.object(quick, "new_tensor", new_tensor),
        ):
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
    dtype, device, bias = query.dtype, query.device, options.pop("bias", None)
    more = {
        "sinks": options.pop("sinks", None),
        "bias": bias if bias is None else bias_tensor(bias),
    }
    more = {name: x.to(device) for name, x in more.items() if x is not None}
    leaves = [query, key, value, *more.values()]
    generator = torch.Generator().manual_seed(1)
    grad_out = torch.randn(*query.shape[:3], value.shape[3], generator=generator).to(dtype)
    grad_lse = torch.randn(query.shape[:3], generator=generator)

    def run(function, leaves, backward=backward, **options):
        leaves = [x.detach().requires_grad_(backward) for x in leaves]
        options |= dict(zip(more, leaves[3:], strict=True))
        options |= {} if bias is None else {"bias": with_tensor(bias, options["bias"])}
        out, lse = function(*leaves[:3], moved(pattern, leaves[0].device), **options)
        if not backward:
            return [out, lse]
        grads = torch.autograd.grad([out, lse], leaves, [grad_out.to(out), grad_lse.to(lse)])
        return [out, lse, *grads]

    def run_ours(backward):
        torch.manual_seed(0)
        with poisoned():
            return run(
                longattn.attention, leaves, backward, return_lse=True, **moved(options, device)
            )

    ours = run_ours(backward)
    assert [x.dtype for x in ours[:2]] == [dtype, torch.float32]
    # Without gradients, other kernels may serve.
    other = backward and (query.is_cpu or isinstance(pattern, longattn.Select))
    inferred = run_ours(False) if other else []

    options = moved(options, "cpu")
    if (p := options.pop("dropout_p", 0)) and dropout is None:
        torch.manual_seed(0)
        seed = torch.randint(2**63 - 1, (1,), device=device).item()
        dropout = dropout_factors(seed, (*query.shape[:3], key.shape[2]), p)
    exact = run(attention, [x.cpu().double() for x in leaves], dropout=dropout, **options)
    plain = run(attention, [x.cpu() for x in leaves], dropout=dropout, **options)
    names = ["out", "lse", *(f"grad_{name}" for name in ("query", "key", "value", *more))]
    for found in ours, inferred:
        for name, *results in zip(names, found, exact, plain, strict=False):
            assert_close(name, *results, dtype)
    return ours


def moved(value, device):
    """Return tensors, and the options and patterns that hold them, on a device."""
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    movable = isinstance(value, torch.Tensor | longattn.Ranges | longattn.Select)
    return value.to(device) if movable else value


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
