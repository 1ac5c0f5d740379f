"""`Select`: any table is safe, its order is free, and a model can learn through it."""

import pytest
import torch
import torch.nn.functional as F
from support import guard, oracle

import longattn
from longattn import Select

BLOCKS = [(1, 1), (1, 16), (4, 3), (16, 16), (40, 1), (2, 2**31), (2**40, 2)]


def table(*shape, high, seed=0):
    return torch.randint(-2, high + 2, shape, generator=torch.Generator().manual_seed(seed))


def test_the_mask_follows_the_definition():
    index = table(7, 4, high=6)
    expected = [
        [j // 5 in index[i // 3].tolist() and j <= i + 4 for j in range(27)] for i in range(20)
    ]
    assert Select(index, (3, 5), causal=True).to_dense(20, 27, q_offset=4).tolist() == expected


@pytest.mark.emulated
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_order_repeats_and_wild_entries_change_no_bit(block, device):
    inputs = oracle.inputs(
        70, 90, batch=2, heads=4, key_heads=1, dtype=torch.float16, device=device
    )
    index, huge = table(2, 2, -(-70 // block[0]), 5, high=90 // block[1]), torch.iinfo(torch.int64)
    wild = torch.tensor([huge.min, huge.max, 2**32 + 1, -(2**32), 2**31]).expand_as(index)
    expected = oracle.check(*inputs, Select(index, block, causal=True))
    other = Select(torch.cat([index.flip(3), wild, index], 3), block, causal=True)
    assert all(map(torch.equal, oracle.check(*inputs, other), expected))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_same_bits_at_any_thread_count(block):
    inputs = oracle.inputs(300, 5000, heads=2, key_heads=1)
    pattern = Select(
        table(1, 2, -(-300 // block[0]), 140 // block[1] + 3, high=5000 // block[1]), block
    )
    bias = longattn.RelativeBias(torch.rand(2, 500), 4000)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, bias=bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("slots", "block"), [(256, (1, 1)), (33, (1, 16)), (130, (3, 4))])
def test_long_rows_that_many_heads_share_train_in_tiles(slots, block, dtype):
    inputs = oracle.inputs(20, 700, batch=2, heads=18, key_heads=1, dtype=dtype)
    index = table(2, 1, -(-20 // block[0]), slots, high=700 // block[1])
    pattern, bias = Select(index, block, causal=True), longattn.Alibi(torch.arange(18) / 900)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, bias=bias, q_offset=600))
    with guard.guard_pages("end") as launched:
        oracle.check(*inputs, pattern, key_mask=torch.arange(700).repeat(2, 1) % 7 > 0)
    assert {name.split("_")[0] for name in launched} == {"tidy", "tiled"}


@pytest.mark.emulated
@pytest.mark.parametrize("keys", [1, 128, 159])
def test_rows_with_many_of_the_keys_are_marked_in_tiles(keys, device, launches):
    inputs = oracle.inputs(40, keys, batch=2, heads=4, key_heads=2, device=device)
    index, huge = table(2, 2, 40, 64, high=keys), torch.iinfo(torch.int64)
    index[:, :, 3], index[:, :, 4], index[:, :, 5] = -1, keys - 1, 31  # The last bit of a word.
    wild = torch.tensor([huge.min, huge.max, 2**32 + 1, -(2**32), 2**31]).expand(2, 2, 40, 5)
    expected = oracle.check(*inputs, Select(index))
    other = Select(torch.cat([index.flip(3), wild, index], 3))
    assert all(map(torch.equal, oracle.check(*inputs, other), expected))
    assert launches.count_of("tiled_backward") > 0 == launches.count_of("gather")


@pytest.mark.emulated
@pytest.mark.parametrize("offset", [100, torch.tensor([100])], ids=["int", "tensor"])
def test_marked_rows_meet_no_key_outside_their_picks(offset, device):
    query, key, value = oracle.inputs(16, 128, batch=1, device=device)
    pattern = Select(torch.arange(36, 100, device=device).expand(16, 64), causal=True)
    offset = offset.to(device) if torch.is_tensor(offset) else offset
    expected = longattn.attention(query, key, value, pattern, q_offset=offset)
    value[:, :, :36] = value[:, :, 100:] = torch.nan
    assert torch.equal(longattn.attention(query, key, value, pattern, q_offset=offset), expected)


def test_marked_rows_give_the_same_bits_at_any_thread_count():
    inputs = oracle.inputs(300, 1100, heads=2, key_heads=1)
    pattern = Select(table(1, 2, 300, 275, high=1100), causal=True)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern))
    with guard.guard_pages("end") as launched:
        oracle.check(*inputs, pattern, key_mask=torch.arange(1100)[None] % 7 > 0)
    assert {name.split("_")[0] for name in launched} == {"mark", "tiled"}


@pytest.mark.emulated
@pytest.mark.parametrize("slots", [0, 1, 200])
def test_a_latent_head_shared_by_many(slots, device):
    sizes = {"heads": 16, "key_heads": 1, "size": 576, "value_size": 512, "dtype": torch.bfloat16}
    query, key, _ = oracle.inputs(2, 150, **sizes, device=device)
    oracle.check(query, key, key[..., :512], Select(table(2, slots, high=150)))


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (ValueError, "batch or heads", (table(1, 9, 2, high=9),)),
        (TypeError, "must be a pair", (table(9, 2, high=9), 4)),
        (ValueError, "at least 1", (table(9, 2, high=9), (0, 4))),
        (ValueError, "needs 3 rows for 9 queries", (table(9, 2, high=9), (4, 4))),
        (TypeError, "True or False", (table(9, 2, high=9), (1, 1), 1)),
        (TypeError, "must hold integers", (torch.ones(9, 2, dtype=torch.bool),)),
    ],
)
def test_bad_arguments(error, words, arguments):
    with pytest.raises(error, match=words):
        longattn.attention(*oracle.inputs(9), Select(*arguments))


class Model(torch.nn.Module):
    """Each query picks two blocks of 8 by a learned gate, and has a learned relative bias."""

    def __init__(self, attention):
        super().__init__()
        self.attention, self.embed = attention, torch.nn.Embedding(16, 32)
        self.project, self.predict = torch.nn.Linear(32, 96), torch.nn.Linear(32, 16)
        self.table = torch.nn.Parameter(torch.zeros(2, 12))

    def forward(self, tokens):
        x = self.embed(tokens)
        query, key, value = self.project(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        gate = query @ key.unflatten(2, (-1, 8)).mean(3).mT
        own = (torch.arange(64) // 8)[:, None].expand(*gate.shape[:3], 1)
        picked = gate.masked_fill(torch.arange(8) >= own, -1e9).topk(2).indices
        pattern = Select(torch.cat([picked, own], 3), (1, 8), causal=True)
        out = self.attention(query, key, value, pattern, bias=longattn.RelativeBias(self.table, 11))
        return self.predict(x + out.transpose(1, 2).flatten(2))


def test_learned_blocks_and_a_learned_bias_train_like_their_dense_twin():
    def losses(attention):
        torch.manual_seed(0)
        model, found = Model(attention), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        for _ in range(40):
            tokens = torch.randint(16, (8, 64))
            loss = F.cross_entropy(model(tokens)[:, 2:].mT, tokens[:, :-2])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    ours, dense = losses(longattn.attention), losses(lambda *x, **y: oracle.attention(*x, **y)[0])
    assert dense[-1] < dense[0] / 2
    assert ours == pytest.approx(dense, abs=5e-3)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_rows_that_are_read_often_give_the_same_bits_in_any_layout(dtype):
    """Transposed ones are then copied. With AVX-512, these sizes also make zones."""
    inputs = oracle.inputs(300, 1100, size=300, value_size=260, dtype=dtype)
    spread = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    pattern = Select(table(1, 2, 300, 130, high=1100))
    expected = oracle.check(*inputs, pattern)
    oracle.check(spread[0], *(x[:, :1].expand_as(x) for x in spread[1:]), pattern)

    def run():
        results = oracle.check(*spread, pattern)
        assert all(map(torch.equal, results, expected))
        assert [x.stride() for x in results[2:]] == [x.stride() for x in spread]
        return results

    oracle.assert_repeatable(run)


@pytest.mark.parametrize("slots", [0, 1, 40])
def test_a_mostly_empty_table_of_large_blocks_is_gathered(slots, launches):
    index = torch.full((600, slots), -1)
    index[7] = torch.arange(slots)
    oracle.check(*oracle.inputs(600), Select(index, (1, 64)))
    assert launches.count_of("gather") > 0 == launches.count_of("tiled")
