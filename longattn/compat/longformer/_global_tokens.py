"""The global tokens of a batch, packed into as many slots as its fullest sample needs."""

from dataclasses import dataclass

import torch

from longattn.ops._masks import marked_first
from longattn.ops._tracing import frozen


@dataclass(frozen=True)
class GlobalTokens:
    """Each sample's global tokens in order, then unused slots that point at other tokens."""

    mask: torch.Tensor  # (batch, length) bool
    positions: torch.Tensor  # (batch, slots) int64, without repeats in a row
    used: torch.Tensor  # (batch, slots) bool

    @staticmethod
    def find(mask: torch.Tensor) -> "GlobalTokens | None":
        """Return the tokens at which `mask` is true, or None. This waits for a GPU."""
        most = mask.sum(1).max() if mask.numel() else 0
        positions = marked_first(mask)[:, : frozen(most, "the most global tokens in a sample")]
        used = mask.gather(1, positions)
        return GlobalTokens(mask, positions, used) if int(positions.shape[1]) else None

    def take(self, states: torch.Tensor) -> torch.Tensor:
        """Turn (batch, length, ...) into (batch, slots, ...), with zeros in unused slots."""
        rows = states[self._samples(), self.positions]
        used = self.used.reshape(self.used.shape + (1,) * (rows.ndim - 2))
        return rows.masked_fill(~used, 0)

    def add_(self, states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Add the used (batch, slots, hidden) `rows` to their tokens' `states`, in place."""
        rows = rows.masked_fill(~self.used[..., None], 0).to(states.dtype)
        return states.index_put_((self._samples(), self.positions), rows, accumulate=True)

    def seen_by(self, length: int, causal: bool) -> torch.Tensor:
        """Return the slots that each token sees, to broadcast to (batch, length, slots)."""
        if not causal:
            return self.used[:, None, :]
        tokens = torch.arange(length, device=self.positions.device)
        return self.used[:, None, :] & (self.positions[:, None, :] <= tokens[:, None])

    def sight(self, length: int, causal: bool) -> torch.Tensor:
        """Return the tokens that each slot sees, to broadcast to (batch, slots, length)."""
        if not causal:
            return self.used[:, :, None]
        tokens = torch.arange(length, device=self.positions.device)
        return self.used[:, :, None] & (tokens <= self.positions[:, :, None])

    def _samples(self) -> torch.Tensor:
        return torch.arange(self.positions.shape[0], device=self.positions.device)[:, None]
