"""`Window` as a value: its mask, on which the oracle relies, and its stored form."""

import io
import itertools
import pickle

import pytest
import torch

from longattn import Window


@pytest.mark.parametrize(
    ("left", "right", "q_offset"),
    list(itertools.product([0, 2, None], [0, 3, None], [None, -2, 5])),
)
def test_the_mask_follows_the_definition(left, right, q_offset):
    expected = torch.zeros(2, 6, 9, dtype=torch.bool)
    reach = range(-20 if left is None else -left, 20 if right is None else right + 1)
    for (head, dilation), i, s in itertools.product(enumerate([1, 3]), range(6), reach):
        j = i + (3 if q_offset is None else q_offset) + s * dilation
        if 0 <= j < 9:
            expected[head, i, j] = True
    assert torch.equal(Window(left, right, [1, 3]).to_dense(6, 9, q_offset=q_offset), expected)
    assert torch.equal(Window(left, right, 3).to_dense(6, 9, q_offset=q_offset), expected[1])


def test_windows_are_values():
    window = Window(4, None, torch.tensor([1, 2]))
    assert (window.left, window.right, window.dilation) == (4, None, (1, 2))
    assert {window, Window(4, None, [1, 2]), Window(4, 0)} == {window, Window(4, 0)}
    assert repr(window) == "Window(4, None, dilation=(1, 2))"


def test_torch_loads_a_window_without_running_code():
    file = io.BytesIO()
    torch.save(Window(4, None, [1, 2]), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == Window(4, None, [1, 2])


FORMAT_1 = (
    b"\x80\x02clongattn\nWindow\n)\x81}(Vformat\nK\x01Vleft\nK\x04Vright\nN"
    b"Vdilation\nK\x01K\x02\x86ub."
)


def test_format_1_still_opens():
    assert pickle.loads(FORMAT_1) == Window(4, None, [1, 2])
    with pytest.raises(ValueError, match="got format 7"):
        pickle.loads(FORMAT_1.replace(b"format\nK\x01", b"format\nK\x07"))
