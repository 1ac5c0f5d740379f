"""Seeded random patterns, options and biases. A shape is (batch, heads, queries, keys)."""

import math
import random

import torch

import longattn

#: Sizes on either side of vector widths and tile edges.
_EDGES = [n + step for n in (4, 8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]


class Draw(random.Random):
    """Its own random state, so that threads and torch's seed do not disturb it."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def chance(self, p):
        return self.random() < p

    def size(self, most):
        edges = [n for n in _EDGES if n <= most]
        return self.choice(edges) if edges and self.chance(0.5) else self.randint(1, most)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def mask(self, share, *shape):
        return torch.rand(shape, generator=self.generator) < share

    def tensor(self, *shape, dtype=None, std=1.0):
        """Dense, or with permuted axes, gaps, an odd start or a repeated axis."""
        order, steps, start = list(range(len(shape))), [1] * len(shape), 0
        if self.chance(0.7):
            moved = len(shape) - self.chance(0.7)  # The last axis mostly stays dense.
            order[:moved] = self.sample(order[:moved], moved)
            steps[self.randrange(len(shape))] = self.choice([0, 1, 1, 2])
            start = self.randrange(4)
        strides, extent = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = extent * steps[axis]
            extent = max(extent, strides[axis] * shape[axis]) + (start == 3)
        storage = std * torch.randn(start + extent, generator=self.generator)
        return storage.to(dtype or self.dtype).as_strided(shape, strides, start)


def _window(draw, shape):
    left, right = (draw.choice([0, 1, draw.size(40), draw.size(300), None]) for _ in range(2))
    dilation = draw.choice([1, 1, draw.size(9), 400, [draw.size(5) for _ in range(shape[1])]])
    return longattn.Window(left, right, dilation), shape


def _blocks(draw, shape):
    (_, heads, queries, keys), size = shape, draw.size(70)
    layout = draw.mask(
        draw.random(), *draw.choice([(), (heads,)]), -(-queries // size), -(-keys // size)
    )
    return longattn.BlockSparse(layout, size, causal=draw.chance(0.3)), shape


def _graph(draw, shape):
    _, _, queries, keys = shape
    index = draw.integers(-1 - keys // 4, keys, queries, draw.size(draw.choice([9, 150])))
    index[-1, -1] = keys - 1
    return longattn.Graph(index, keys=keys), shape


def _leading(draw, shape):
    divisors = [n for n in range(1, shape[1] + 1) if shape[1] % n == 0]
    return draw.choice([(), (draw.choice([1, shape[0]]), draw.choice(divisors))])


def _ranges(draw, shape):
    _, _, queries, keys = shape
    sizes = *_leading(draw, shape), queries, draw.choice([1, 1, 2, 5])
    start = draw.integers(-9, keys + 3, *sizes)
    if draw.chance(0.5):  # Neighbours have nearly the same ranges, so tiles are seen whole.
        start = start[..., :1, :] // 2 + torch.arange(queries)[:, None] // draw.choice([1, 50])
    stop = start + draw.integers(-2, 3, *sizes) + draw.size(max(keys, 1))
    return longattn.Ranges(start, stop), shape


def _select(draw, shape):
    _, _, queries, keys = shape
    block = draw.choice([1, 1, 3, 8, 40]), draw.choice([1, 1, 5, 16, 64])
    sizes = *_leading(draw, shape), -(-queries // block[0]), draw.size(draw.choice([9, 150]))
    index = draw.integers(-2, keys // block[1] + 3, *sizes)
    return longattn.Select(
        index.int() if draw.chance(0.5) else index, block, draw.chance(0.5)
    ), shape


def _many_picks(draw, shape):
    shape = *shape[:2], max(shape[2], 16), shape[3]
    queries, keys = shape[2:]
    index = draw.integers(-2, keys + 3, *_leading(draw, shape), queries, max(keys // 3, 64))
    if draw.chance(0.5):  # Each row keeps to a part of the keys.
        index = index // 3 + torch.arange(queries)[:, None] * keys // queries
    return longattn.Select(
        index.int() if draw.chance(0.5) else index, causal=draw.chance(0.5)
    ), shape


def _neighborhood(draw, shape):
    count, axes = draw.randint(1, 3), []
    for _ in range(count):
        length = draw.randint(1, math.ceil((2 * max(shape[3], 1)) ** (1 / count)))
        dilation = min(draw.choice([1, 1, 2, 3]), length)
        kernel = draw.randint(1, length // dilation)
        axes.append(
            (length, kernel, draw.choice([1, draw.randint(1, kernel)]), dilation, draw.chance(0.3))
        )
    pattern = longattn.Neighborhood(*zip(*axes, strict=True))
    return pattern, (*shape[:2], *[math.prod(pattern.grid)] * 2)


def banded(draw, shape):
    return draw.choice([_window, _window, _ranges])(draw, shape)


#: Each returns a pattern, and the shape that it fits.
PATTERNS = {
    "window": _window,
    "blocks": _blocks,
    "graph": _graph,
    "ranges": _ranges,
    "select": _select,
    "many picks": _many_picks,
    "neighborhood": _neighborhood,
}


def options(draw, shape):
    batch, _, queries, keys = shape
    found = {}
    if draw.chance(0.3):
        found["key_mask"] = draw.mask(draw.random(), batch, keys)
    if draw.chance(0.3):
        ids = [draw.integers(0, 3, batch, length) for length in (queries, keys)]
        found["segment_ids"] = tuple(x.sort().values if draw.chance(0.7) else x for x in ids)
    if draw.chance(0.3):
        found["softcap"] = draw.uniform(0.5, 5)
    if draw.chance(0.25):
        offsets = draw.integers(-queries // 2 - 3, keys + 3, 3)
        found["q_offset"] = offsets[draw.integers(0, 3, *draw.choice([(batch,), (batch, queries)]))]
        if "segment_ids" in found and draw.chance(0.5):
            found["segment_ids"] = found["segment_ids"][1]
    if (queries <= keys or "q_offset" in found) and draw.chance(0.3):
        found["global_mask"] = draw.mask(0.05, batch, keys)
    elif "q_offset" not in found and draw.chance(0.2):
        found["q_offset"] = draw.randint(-queries - 3, keys + 3)
    return found


def bias(draw, shape):
    batch, heads, _, keys = shape
    kind, dtype = draw.randrange(3), draw.choice([draw.dtype, torch.float32])
    if kind == 0:
        slopes = draw.tensor(
            *draw.choice([(heads,), (batch, heads)]), dtype=dtype, std=2 / (keys + 9)
        )
        return longattn.Alibi(slopes)
    if kind == 1:
        count = draw.size(draw.choice([9, 2 * keys + 1]))
        return longattn.RelativeBias(
            draw.tensor(heads, count, dtype=dtype), draw.randint(-5, count + 5)
        )
    sizes = [size if draw.chance(0.7) else 1 for size in shape][draw.choice([0, 0, 1, 2, 3]) :]
    return draw.tensor(*sizes, dtype=dtype)
