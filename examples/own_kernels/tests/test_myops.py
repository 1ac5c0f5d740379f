"""The built package against dense products. This needs torch and apache-tvm-ffi alone."""

import myops
import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH, HEADS, W = 37, 2, 3
DILATION = torch.tensor([1, 4])
BAND = torch.arange(LENGTH)[:, None, None] + DILATION[:, None] * torch.arange(-W, W + 1)
TABLE = torch.randint(-2, LENGTH, (LENGTH, 2 * W + 1), generator=torch.Generator().manual_seed(0))
PRODUCTS = {
    "band": (BAND, lambda x, y, weighted: myops.diagonaled_mm(x, y, W, DILATION, weighted)),
    "graph": (TABLE[:, None], lambda x, y, weighted: myops.graph_mm(x, y, TABLE, weighted)),
}


@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("family", PRODUCTS)
def test_a_product_and_its_gradients(family: str, weighted: bool, size: int) -> None:
    keys, product = PRODUCTS[family]
    chosen = (keys.expand(-1, HEADS, -1)[..., None] == torch.arange(LENGTH)).float().to(DEVICE)
    torch.manual_seed(0)
    x = torch.randn(2, LENGTH, HEADS, 2 * W + 1 if weighted else size, device=DEVICE)
    y = torch.randn(2, LENGTH, HEADS, size, device=DEVICE)
    inputs = x.requires_grad_(), y.requires_grad_()

    out = product(x, y, weighted)
    rule = "bihs,ihsj,bjhk->bihk" if weighted else "bihk,ihsj,bjhk->bihs"
    dense = torch.einsum(rule, x, chosen, y)
    grad = torch.randn_like(dense)
    actual, expected = ([z, *torch.autograd.grad(z, inputs, grad)] for z in (out, dense))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
