"""Linear maps on images, written as a few small matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.threat.dct import basis


class SeparableFilter:
    """Analyse with `rows` and `columns`, weight the coefficients by `gain`, and synthesise again."""

    def __init__(self, rows: Tensor, columns: Tensor, gain: Tensor | None = None) -> None:
        self.rows, self.columns = rows.contiguous(), columns.contiguous()
        self.gain = None if gain is None or bool((gain == 1).all()) else gain

    def __call__(self, x: Tensor) -> Tensor:
        # Shrinking the narrower side first makes the later products small.
        rows, columns = self.rows, self.columns
        if len(rows) < len(columns):
            return rows.T @ (self._weighted(rows @ x @ columns.T) @ columns)
        return rows.T @ self._weighted(rows @ (x @ columns.T)) @ columns

    def _weighted(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.gain is None else coefficients * self.gain


class DctFilter:
    """Weights each DCT coefficient by `gain`, computing only the rows and columns that the gain touches."""

    def __init__(self, gain: Tensor, like: Tensor) -> None:
        # A rim or a ring is two thin strips, which cost far less than their bounding box.
        beyond = torch.arange(gain.shape[-1]) >= _cheapest_split(gain.reshape(-1, *gain.shape[-2:]).any(0))
        self.blocks = _blocks([gain * beyond, gain * ~beyond], like)

    def __call__(self, x: Tensor) -> Tensor:
        first, *others = (block(x) for block in self.blocks)
        return sum(others, first)


def _cheapest_split(used: Tensor) -> int:
    """The column at which to cut the coefficients into two blocks, or 0 to keep them in one."""

    def costs(mask: Tensor) -> Tensor:
        """Of the blocks that hold the first 0, 1, 2... columns."""
        rows, columns = mask.cummax(1).values.sum(0), mask.any(0).cumsum(0)
        return F.pad(rows.minimum(columns) * (rows.maximum(columns) + len(mask)), (1, 0))

    totals = costs(used) + costs(used.flip(1)).flip(0)
    return int(totals.argmin()) if totals.min() < 0.9 * totals[0] else 0  # a second block has its overhead


def _blocks(gains: list[Tensor], like: Tensor) -> list[SeparableFilter]:
    blocks = []
    for gain in gains:
        used = gain.reshape(-1, *gain.shape[-2:]).any(0)
        rows, columns = used.any(1), used.any(0)
        if used.any():
            parts = basis(len(rows))[rows], basis(len(columns))[columns], gain[..., rows, :][..., columns]
            blocks.append(SeparableFilter(*(part.to(like) for part in parts)))
    return blocks
