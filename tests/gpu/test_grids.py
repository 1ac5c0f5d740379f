"""The generated launchers size their own grids."""

import pytest
import torch

from longattn._spec.signatures.products import TABLE_SCORES
from longattn.ops._backends.launch import launch


def table_scores(batch, length, device):
    """Every tensor repeats one element, which the last argument returns."""
    one, result = torch.ones(1, 1, 1, 1, device=device), torch.zeros(1, 1, 1, 1, device=device)
    rows, out = (x.expand(batch, length, 1, 1) for x in (one, result))
    table = torch.zeros(1, 1, dtype=torch.int32, device=device).expand(length, 1)
    arguments = {"queries": rows, "keys": rows, "out": out, "table": table, "fill": 0.0}
    launch(TABLE_SCORES, one, arguments)
    return result.item()


def test_an_oversized_grid_is_refused(device):
    with pytest.raises(ValueError, match=r"at most 2,147,483,647 blocks.*Split the batch"):
        table_scores(2**17, 2**17, device)


def test_an_empty_grid_is_not_launched(device):
    assert table_scores(1, 1, device) == 1
    assert table_scores(0, 1, device) == 0
