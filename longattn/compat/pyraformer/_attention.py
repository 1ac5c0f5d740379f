"""Pyraformer's attention layer on the fused Graph kernel."""

from typing import Any

from torch import Tensor, nn

from longattn.functional import attention
from longattn.patterns import Graph, _indices


class PyramidalAttention(nn.Module):
    """Self-attention along an index table, with the residual and layer norm around it.

    Arguments and parameter names are upstream's, so its checkpoints load. As there, `d_v` is not
    used, and `normalize_before` normalises only the input of the queries. `k_q_mask` is kept as an
    attribute but not read: the true transposed index is derived from `q_k_mask`.

    The table is copied when it is passed or assigned, and follows the inputs to their device.
    """

    def __init__(
        self,
        n_head: int,
        d_model: int,
        d_k: int,
        d_v: int,
        dropout: float,
        normalize_before: bool,
        q_k_mask: Tensor,
        k_q_mask: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.n_head, self.d_k, self.normalize_before = n_head, d_k, normalize_before
        # Drawn in upstream's order, so that a seed gives the same initial weights.
        self.w_qs = nn.Linear(d_model, n_head * d_k, bias=False)
        self.w_ks = nn.Linear(d_model, n_head * d_k, bias=False)
        self.w_vs = nn.Linear(d_model, n_head * d_k, bias=False)
        for projection in (self.w_qs, self.w_ks, self.w_vs):
            nn.init.xavier_uniform_(projection.weight)
        self.fc = nn.Linear(n_head * d_k, d_model)
        nn.init.xavier_uniform_(self.fc.weight)
        self.layer_norm = nn.LayerNorm(d_model, eps=1e-6)
        self.dropout_attn = nn.Dropout(dropout)  # Holds the rate; the kernel does the dropping.
        self.dropout_fc = nn.Dropout(dropout)
        self.q_k_mask, self.k_q_mask = q_k_mask, k_q_mask

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "q_k_mask":
            nodes = len(_indices.table(name, value))
            self._graph = Graph.__new__(Graph)._from_table(name, value, nodes)
        super().__setattr__(name, value)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map (batch, nodes, d_model) to the same shape."""
        if hidden_states.dim() != 3:
            raise ValueError(
                f"hidden_states must have shape (batch, nodes, d_model), got "
                f"{tuple(hidden_states.shape)}. Add a batch axis with [None]."
            )
        asking = self.layer_norm(hidden_states) if self.normalize_before else hidden_states
        attended = attention(
            self._heads(self.w_qs(asking)),
            self._heads(self.w_ks(hidden_states)),
            self._heads(self.w_vs(hidden_states)),
            self._graph,
            dropout_p=self.dropout_attn.p if self.dropout_attn.training else 0.0,
        )
        out = self.dropout_fc(self.fc(attended.transpose(1, 2).flatten(2))) + hidden_states
        return out if self.normalize_before else self.layer_norm(out)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(2, (self.n_head, self.d_k)).transpose(1, 2)
