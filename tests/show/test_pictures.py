"""What `python -m longattn show` draws."""

import struct
import zlib

import pytest
import torch
from support import children

from longattn import BlockSparse, Graph, Window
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
    ],
)
def test_each_cell_has_the_share_that_the_dense_mask_has(make, queries, keys):
    pattern = make(queries, keys)
    mask = pattern.to_dense(queries, keys).expand(2, queries, keys)[1].double()
    rows = torch.eye(7).double()[torch.arange(queries) * 7 // queries]
    columns = torch.eye(11).double()[torch.arange(keys) * 11 // keys]
    cells = coverage(Sized(pattern, queries, keys, ""), 1, 7, 11)
    assert cells.pairs == mask.sum()
    expected = rows.T @ mask @ columns / torch.outer(rows.sum(0), columns.sum(0))
    torch.testing.assert_close(cells.shares, expected)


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
