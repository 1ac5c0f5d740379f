"""A small model around `attention`, for tests of compilation and export."""

import torch

import longattn


class Layer(torch.nn.Module):
    """Takes (batch, length, heads, size), as models keep it, and uses every option."""

    def __init__(self, pattern, dropout_p=0.0):
        super().__init__()
        self.pattern, self.dropout_p = pattern, dropout_p
        self.sinks = torch.nn.Parameter(torch.tensor([0.3, -0.2]))

    def forward(self, x, tokens):
        x = x.transpose(1, 2)
        out, lse = longattn.attention(
            x,
            x[:, :1] * 2,
            x[:, 1:].sin(),
            self.pattern,
            key_mask=tokens != 0,
            global_mask=tokens == 1,
            segment_ids=(tokens == 2).cumsum(1),
            softcap=4.0,
            sinks=self.sinks,
            dropout_p=self.dropout_p,
            return_lse=True,
        )
        return out.transpose(1, 2).flatten(2) + lse.sum(1)[..., None]


def batch(length, device):
    generator = torch.Generator().manual_seed(length)
    x = torch.randn(3, length, 2, 8, generator=generator).to(device).requires_grad_()
    return x, torch.randint(9, (3, length), generator=generator).to(device)


def assert_same_training_step(function, layer, length, device):
    results = []
    for run in function, layer:
        x, tokens = batch(length, device)
        torch.manual_seed(0)
        out = run(x, tokens)
        results.append((out, *torch.autograd.grad(out.square().mean(), x)))
    torch.testing.assert_close(*results)
