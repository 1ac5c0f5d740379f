"""PyramidalAttention against a dense masked layer with the same parameters."""

import copy

import pytest
import torch
from torch import nn

from longattn.compat.pyraformer import PyramidalAttention, get_k_q, get_mask, get_q_k

HEADS, WIDTH, SIZE = 2, 16, 8
LENGTH, STRIDE, NEIGHBOURS, HORIZON = 65, 4, 3, 8


class DenseAttention(nn.Module):
    def __init__(self, blocked, normalize_before):
        super().__init__()
        for name in ("w_qs", "w_ks", "w_vs"):
            self.add_module(name, nn.Linear(WIDTH, HEADS * SIZE, bias=False))
        self.fc = nn.Linear(HEADS * SIZE, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.register_buffer("blocked", blocked, persistent=False)
        self.normalize_before = normalize_before

    def forward(self, x):
        projected = self.w_qs(self.layer_norm(x) if self.normalize_before else x)
        q, k, v = (t.unflatten(2, (HEADS, SIZE)) for t in (projected, self.w_ks(x), self.w_vs(x)))
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / SIZE**0.5
        weights = scores.masked_fill(self.blocked, -torch.inf).softmax(-1)
        out = x + self.fc(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        return out if self.normalize_before else self.layer_norm(out)


def dense_layer(normalize_before=False):
    return DenseAttention(get_mask(LENGTH, [STRIDE] * 3, NEIGHBOURS, "cpu")[0], normalize_before)


def fused_layer(normalize_before=False, dropout=0.0):
    table = get_q_k(LENGTH, NEIGHBOURS, STRIDE, "cpu")
    return PyramidalAttention(
        HEADS, WIDTH, SIZE, SIZE, dropout, normalize_before, table, get_k_q(table)
    )


def assert_same_layer(fused, dense, device):
    fused.load_state_dict(dense.state_dict())
    x = torch.randn(len(dense.blocked), 1, WIDTH).transpose(0, 1)
    grad = torch.randn(x.shape)
    out, expected = fused.to(device)(x.to(device)), dense.double()(x.double())
    out.backward(grad.to(device))
    expected.backward(grad.double())
    torch.testing.assert_close(out.cpu(), expected.float(), atol=1e-5, rtol=1e-5)
    for name, parameter in dense.named_parameters():
        found = fused.get_parameter(name).grad.cpu()
        torch.testing.assert_close(found, parameter.grad.float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("normalize_before", [False, True])
def test_a_dense_checkpoint_loads_and_gives_the_same_outputs_and_gradients(
    normalize_before, device
):
    torch.manual_seed(0)
    assert_same_layer(fused_layer(normalize_before), dense_layer(normalize_before), device)


def test_an_assigned_one_way_int64_table_with_repeats_stays_on_the_cpu(device):
    torch.manual_seed(0)
    table = torch.randint(12, (1, 12, 6))
    fused = fused_layer()
    fused.q_k_mask = table
    blocked = torch.ones(12, 12, dtype=torch.bool).scatter(1, table[0], False)
    assert_same_layer(fused, DenseAttention(blocked, False), device)


def test_attention_weights_are_dropped_in_training_only(device):
    torch.manual_seed(0)
    layer = fused_layer(dropout=0.5).to(device)
    layer.dropout_fc.p = 0.0
    x = torch.randn(2, 86, WIDTH, device=device)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_a_wrong_table_is_refused():
    with pytest.raises(ValueError, match=r"keys, 2, but q_k_mask\[1, 0\] is 2"):
        PyramidalAttention(HEADS, WIDTH, SIZE, SIZE, 0.0, False, torch.tensor([[0], [2]]), None)
    with pytest.raises(ValueError, match="86 queries, got 87"):
        fused_layer()(torch.zeros(1, 87, WIDTH))


class Forecaster(nn.Module):
    """Convolutions build the pyramid, and the last node of each level predicts the horizon."""

    def __init__(self, make_layer):
        super().__init__()
        self.embed = nn.Conv1d(1, WIDTH, 3, padding=1)
        self.coarsen = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, STRIDE, STRIDE) for _ in range(3))
        self.layers = nn.Sequential(make_layer(), make_layer())
        self.head = nn.Linear(4 * WIDTH, HORIZON)

    def forward(self, series):
        levels = [self.embed(series[:, None])]
        for coarsen in self.coarsen:
            levels.append(nn.functional.elu(coarsen(levels[-1])))
        last = torch.tensor([level.shape[2] for level in levels]).cumsum(0) - 1
        nodes = self.layers(torch.cat(levels, dim=2).transpose(1, 2))
        return self.head(nodes[:, last].flatten(1))


def loss_curve(model, device, steps=60):
    generator = torch.Generator().manual_seed(1)
    optimiser = torch.optim.SGD(model.to(device).parameters(), lr=0.05, momentum=0.8)
    losses = []
    for _ in range(steps):
        time = torch.arange(LENGTH + HORIZON) + 1000 * torch.rand(16, 1, generator=generator)
        noise = 0.05 * torch.randn(time.shape, generator=generator)
        series = ((time / 2).sin() + 0.5 * (time / 11).sin() + noise).to(device)
        loss = nn.functional.mse_loss(model(series[:, :LENGTH]), series[:, LENGTH:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_forecaster_trains_to_the_same_loss_curve_as_with_dense_attention(device):
    torch.manual_seed(0)
    dense, fused = Forecaster(dense_layer), Forecaster(fused_layer)
    fused.load_state_dict(dense.state_dict())
    unmasked = copy.deepcopy(dense)
    for layer in unmasked.layers:
        layer.blocked.fill_(False)

    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = loss_curve(dense, device)
        torch.testing.assert_close(loss_curve(fused, device), expected, atol=0, rtol=1e-3)
    assert expected[-5:].mean() < 0.1 * expected[0]
    # The comparison can fail: another pattern gives another curve.
    assert not torch.allclose(loss_curve(unmasked, device, steps=5), expected[:5], rtol=1e-2)
