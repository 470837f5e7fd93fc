"""Linear maps on images, written as a few small matrix products."""

import torch
from torch import Tensor

from bandprobe.threat.dct import basis


class SeparableFilter:
    """Analyse with `rows` and `columns`, weight the coefficients by `gain`, and synthesise again."""

    def __init__(self, rows: Tensor, columns: Tensor, gain: Tensor | None = None) -> None:
        self.rows, self.columns = rows.contiguous(), columns.contiguous()
        self.gain = None if gain is None or bool((gain == 1).all()) else gain

    def __call__(self, x: Tensor) -> Tensor:
        # Shrinking the narrower side first makes the later products small.
        if len(self.rows) < len(self.columns):
            return self.rows.T @ (self._weighted(self.rows @ x @ self.columns.T) @ self.columns)
        return self.rows.T @ self._weighted(self.rows @ (x @ self.columns.T)) @ self.columns

    def _weighted(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.gain is None else coefficients * self.gain

    def cost(self) -> int:
        narrow, wide = sorted((len(self.rows), len(self.columns)))
        return narrow * (wide + self.rows.shape[1])


class DctFilter:
    """Weights each DCT coefficient by `gain`, computing only the rows and columns that the gain touches."""

    def __init__(self, gain: Tensor, like: Tensor) -> None:
        # A rim or a ring is two thin strips, which cost far less than their bounding box.
        height, width = gain.shape[-2:]
        columns_from = int(gain.reshape(-1, height, width)[:, 0].any(0).int().argmax())
        right = torch.arange(width) >= columns_from
        whole, strips = _blocks([gain], like), _blocks([gain * right, gain * ~right], like)
        self.blocks = min(whole, strips, key=lambda blocks: sum(block.cost() for block in blocks))

    def __call__(self, x: Tensor) -> Tensor:
        first, *others = (block(x) for block in self.blocks)
        return sum(others, first)


def _blocks(gains: list[Tensor], like: Tensor) -> list[SeparableFilter]:
    blocks = []
    for gain in gains:
        used = gain.reshape(-1, *gain.shape[-2:]).any(0)
        rows, columns = used.any(1), used.any(0)
        if used.any():
            parts = basis(len(rows))[rows], basis(len(columns))[columns], gain[..., rows, :][..., columns]
            blocks.append(SeparableFilter(*(part.to(like) for part in parts)))
    return blocks
