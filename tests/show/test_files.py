"""Patterns in the forms in which people save them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from longattn import BlockSparse, Graph
from longattn.compat.pyraformer import get_mask

TABLE = [[0, 3, -1], [1, 2, 0], [2, -1, -1], [3, 1, -1]]
MASK = Graph(TABLE).to_dense(4, 4)
EDGES = MASK.nonzero().flip(1).T
CSR = {"indptr": [0, 2, 5, 6, 8], "indices": [0, 3, 0, 1, 2, 2, 1, 3]}
CSC = {"indptr": [0, 2, 4, 6, 8], "indices": [0, 1, 1, 3, 1, 2, 0, 3]}
DIA = {
    "offsets": [-2, -1, 0, 1, 3],
    "data": [[0, 1, 9, 9], [1, 0, 0, 9], [1, 1, 1, 1], [9, 0, 1, 0], [9, 9, 9, 1]],
}
SCIPY = {"shape": [4, 4], "data": np.full(8, 0.5)}


def npy(array):
    return lambda file: np.save(file, array)


def npz(**arrays):
    return lambda file: np.savez_compressed(file, **arrays)


def pt(value, **options):
    return lambda file: torch.save(value, file, **options)


def raw(data):
    return lambda file: file.write(data)


@pytest.fixture
def read(show, tmp_path):
    """Save a file, and return the mask that the command draws for it, or its error."""

    def run(save, *flags):
        with (tmp_path / "saved.bin").open("wb") as file:
            save(file)
        status, text = show(tmp_path / "saved.bin", *flags)
        lines = text.splitlines()[:-2]
        return text if status else [[cell != "·" for cell in line[::2]] for line in lines]

    return run


SAME_GRAPH = {
    "table": (npy(TABLE),),
    "big_endian_fortran": (npy(np.asfortranarray(np.array(TABLE, ">i2"))),),
    "leading_axis": (pt(torch.tensor([TABLE])),),
    "lists": (pt(TABLE),),
    "old_torch_format": (pt(torch.tensor(TABLE), _use_new_zipfile_serialization=False),),
    "unnamed_npz": (lambda file: np.savez(file, TABLE),),
    "both_tables": (npz(q_k_mask=TABLE, k_q_mask=np.zeros((4, 3), int), length=4),),
    "checkpoint": (pt({"epoch": 3, "model": {"w": torch.eye(3), "a.index": torch.tensor(TABLE)}}),),
    "chosen": (npz(a=np.eye(4), b=TABLE), "--entry=b"),
    "bool": (npy(MASK.numpy()),),
    "float": (npy(MASK.double().numpy()),),
    "sdpa_axes": (pt(MASK.to(torch.uint8)[None, None]),),
    "parameter": (pt(torch.nn.Parameter(MASK.float())),),
    "additive": (pt(MASK.float().log()),),
    "additive_half": (pt(~MASK * torch.finfo(torch.float16).min),),
    "blocked": (pt(~MASK), "--as=blocked"),
    "edge_index": (pt({"x": torch.ones(4, 7), "edge_index": EDGES}),),
    "unsigned_edges": (npy(EDGES.numpy().astype(np.uint32)),),
    "pairs": (npy(EDGES.T.numpy()), "--as=edges"),
    "torch_coo": (pt(MASK.float().to_sparse()),),
    "bare_csr": (npz(**CSR),),
    "scipy_csr": (npz(format=b"csr", **SCIPY, **CSR),),
    "scipy_csc": (npz(format=b"csc", **SCIPY, **CSC),),
    "scipy_coo": (npz(format=b"coo", **SCIPY, row=EDGES[1].numpy(), col=EDGES[0].numpy()),),
    "scipy_dia": (npz(format=b"dia", shape=[4, 4], **DIA),),
    "pattern": (pt({"pattern": Graph(TABLE)}),),
}


@pytest.mark.parametrize("form", SAME_GRAPH)
def test_every_form_of_one_graph(read, form):
    assert read(*SAME_GRAPH[form]) == MASK.tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        (npy(MASK.numpy()), "--block-size=2", "--causal"),
        (npz(layout=MASK.numpy(), block_size=2, causal=True),),
        (pt(torch.stack([~MASK, MASK]).long()), "--block-size=2", "--causal", "--head=1"),
        (npz(format=b"bsr", shape=[8, 8], data=np.ones((8, 2, 2)), **CSR), "--causal"),
        (pt(BlockSparse(MASK, 2, causal=True)),),
    ],
)
def test_every_form_of_one_layout(read, arguments):
    expected = BlockSparse(MASK, 2, causal=True).to_dense(7, 7)
    assert read(*arguments, "--length=7") == expected.tolist()


REFUSED = {
    "pairs_or_slots": (npy(EDGES.T.numpy()), "--as index or --as edges"),
    "pyraformer_mask": (pt(get_mask(16, [2, 2], 3, "cpu")), "--as blocked"),
    "several": (npz(a=TABLE, b=TABLE), "holds 'a', 'b'. Choose one with --entry"),
    "vector": (npy([1, 2]), "no array with two or more axes"),
    "float_table": (npy(np.array(TABLE, float)), "index[0, 0] is 0.0"),
    "past_the_end": (npy([[0, 1, 2]] * 2 + [[1, 3, 0]]), "keys, 3, but index[2, 1] is 3"),
    "decreasing_indptr": (npz(indptr=[0, 2, 1, 2], indices=[0, 1]), "pointers[2] = 1"),
    "csr_past_the_end": (npz(indptr=[0, 1, 2], indices=[0, 2]), "indices[1] = 2"),
    "coo_past_the_end": (npz(format=b"coo", shape=[2, 2], row=[2], col=[0]), "damaged"),
    "other_sparse": (npz(format=b"coo", **SCIPY, coords=np.ones((3, 8), int)), ".tocsr()"),
    "no_values": (pt(MASK.to("meta")), "meta device"),
    "layout_alone": (npz(layout=MASK.numpy()), "Pass --block-size"),
    "ragged": (npy(np.array([[0], [1, 2]], object)), "Pad rows"),
    "array_in_pt": (pt(np.array(TABLE)), "never unpickled"),
    "empty": (raw(b""), "not a .npy, .npz or .pt file"),
    "text": (raw(b"0,1\n1,0\n"), "not a .npy, .npz or .pt file"),
    "cut_npy": (lambda file: (np.save(file, TABLE), file.truncate(140)), "damaged"),
    "cut_pt": (lambda file: (torch.save(MASK, file), file.truncate(300)), "cut short"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_wrong_or_ambiguous_is_refused(read, form):
    save, message = REFUSED[form]
    assert message in read(save)


@pytest.mark.parametrize("save", [pt, lambda value: npz(index=np.array([value], object))])
def test_code_in_a_file_is_never_run(read, tmp_path, save):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    assert "never unpickled" in read(save(Toucher()))
    assert not (tmp_path / "touched").exists()


def test_numpy_is_needed_only_for_its_own_files(show, tmp_path, monkeypatch):
    np.save(tmp_path / "table.npy", TABLE)
    torch.save(torch.tensor(TABLE), tmp_path / "table.pt")
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert "pip install numpy" in show(tmp_path / "table.npy")[1]
    assert show(tmp_path / "table.pt")[0] == 0
