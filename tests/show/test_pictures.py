"""What `python -m longattn show` draws."""

import struct
import zlib

import pytest
import torch
from support import children

from longattn import BlockSparse, Graph, Neighborhood, Ranges, Select, Window
from longattn._cli.readers import Sized
from longattn._cli.show.coverage import coverage

RANDOM = torch.Generator().manual_seed(0)


@pytest.mark.parametrize(("queries", "keys"), [(37, 50), (50, 37), (1100, 1100)])
@pytest.mark.parametrize(
    "make",
    [
        lambda q, k: Window(3, 5),
        lambda q, k: Window(None, 0),
        lambda q, k: Window(4, None, dilation=[1, 7]),
        lambda q, k: Graph(torch.randint(-5, k, (q, 4), generator=RANDOM)),
        lambda q, k: BlockSparse(
            torch.rand(2, -(-q // 8), -(-k // 8), generator=RANDOM) < 0.4, 8, causal=True
        ),
        lambda q, k: Ranges(*torch.randint(-5, k + 5, (2, 1, 2, q, 3), generator=RANDOM)),
        lambda q, k: Select(
            torch.randint(-2, k // 2, (-(-q // 3), 9), generator=RANDOM), (3, 4), True
        ),
    ],
)
def test_each_cell_has_the_share_that_the_dense_mask_has(make, queries, keys):
    pattern = make(queries, keys)
    mask = pattern.to_dense(queries, keys).expand(1, 2, queries, keys)[0, 1].double()
    rows = torch.eye(7).double()[torch.arange(queries) * 7 // queries]
    columns = torch.eye(11).double()[torch.arange(keys) * 11 // keys]
    cells = coverage(Sized(pattern, queries, keys, ""), 1, 7, 11)
    assert cells.pairs == mask.sum()
    expected = rows.T @ mask @ columns / torch.outer(rows.sum(0), columns.sum(0))
    torch.testing.assert_close(cells.shares, expected)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("first:2,3", Ranges.first_and_window(2, 3, 60, 60)),
        ("prefix:7", Ranges.prefix_lm(7, 60, 60)),
        ("chunks:8,causal=true", Ranges.chunks(8, 60, 60, causal=True)),
        (
            "neighborhood:2/3/2,grid=3/4/5,dilation=1/1/2",
            Neighborhood((3, 4, 5), (2, 3, 2), 1, (1, 1, 2)),
        ),
    ],
)
def test_a_name_and_a_file_give_the_dense_mask(name, pattern, show, tmp_path):
    cells = coverage(Sized(pattern, 60, 60, ""), 0, 60, 60)
    assert torch.equal(cells.shares, pattern.to_dense(60, 60).double())
    torch.save(pattern, tmp_path / "pattern.pt")
    named, stored = show(name, "--length", 60)[1], show(tmp_path / "pattern.pt")[1]
    assert f"{cells.pairs:,} visible" in named
    assert named.splitlines()[:-2] == stored.splitlines()[:-2]


def test_a_table_with_a_batch_shows_its_first_item(show, tmp_path):
    torch.save(Select(torch.arange(6).view(2, 1, 3, 1), (2, 2)), tmp_path / "index.pt")
    text = show(tmp_path / "index.pt")[1]
    assert "the first of 2 in a batch: 6 queries" in text and "12 visible pairs" in text


def test_the_command_draws_in_ascii_where_the_terminal_has_nothing_else():
    arguments = "-m", "longattn", "show", "window:1,0", "--length", "3"
    assert children.run_python(*arguments, PYTHONIOENCODING="ascii").stdout.splitlines() == [
        "##....",
        "####..",
        "..####",
        "window:1,0: 3 queries (down) x 3 keys (across)",
        "density 55.6%: 5 visible pairs, 1.7 per query",
    ]


def test_a_single_pair_stays_visible_in_a_long_sequence(show, tmp_path):
    index = torch.full((50_000, 1), -1)
    index[:1000, 0], index[-1] = torch.arange(1000), 0
    torch.save(index, tmp_path / "index.pt")
    picture = show(tmp_path / "index.pt", "--size", 8)[1].splitlines()[:4]
    assert picture == ["█·······", "········", "········", "░·······"]


def test_the_png_holds_the_mask(show, tmp_path):
    path = tmp_path / "window.png"
    assert show("window:1,0", "--length=4", "--keys=6", "--size=12", "-o", path)[0] == 0
    data, chunks = path.read_bytes(), {}
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    data = data[8:]
    while data:
        end = 8 + int.from_bytes(data[:4], "big")
        assert zlib.crc32(data[4:end]) == int.from_bytes(data[end : end + 4], "big")
        chunks[data[4:8]], data = data[8:end], data[end + 4 :]
    assert struct.unpack(">II", chunks[b"IHDR"][:8]) == (12, 8)
    pixels = torch.tensor(list(zlib.decompress(chunks[b"IDAT"]))).view(8, 13)[:, 1:]
    assert torch.equal(pixels[::2, ::2] > 0, Window(1, 0).to_dense(4, 6))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("window:2", Window(2, 2)),
        ("Window:none,0,dilation=3/1", Window(None, 0, 3)),
        ("pyramid:4/2,neighbours=5", Graph.pyramid(64, [4, 2], 5)),
        ("bigbird:4,random-blocks=1,seed=7", BlockSparse.bigbird(64, 4, random_blocks=1, seed=7)),
    ],
)
def test_names(show, name, pattern):
    length = getattr(pattern, "num_queries", 64)
    mask = pattern.to_dense(length, length).tolist()
    lines = show(name, "--length=64", "--size=200")[1].splitlines()[:-2]
    assert [[cell != "·" for cell in line[::2]] for line in lines] == mask


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["windows"], "No pattern or file is called 'windows'"),
        (["window"], "missing a required argument: 'left'"),
        (["window:-1"], "must not be negative"),
        (["window:1.5"], "got '1.5'"),
        (["bigbird:colour=1"], "'colour'"),
        (["window:1", "--length=0"], "--length must be"),
        (["window:1", "--causal"], "describe a file"),
        (["bigbird:heads=2", "--head=2"], "from 0 to 1, got 2"),
        (["window:1", "-o", "picture.jpg"], "must end in .png"),
        (["window:1", "-o", "no/such/folder.png"], "Cannot write"),
        (["missing.npy"], "Cannot read missing.npy"),
    ],
)
def test_bad_arguments_get_one_line(show, arguments, message):
    status, text = show(*arguments)
    assert status == 1 and message in text and text.count("\n") == 1
