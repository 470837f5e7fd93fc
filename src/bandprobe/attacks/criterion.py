"""What counts as a win for the attacker."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Criterion:
    """An answer that is neither the label nor `reject`; with `targeted`, the answer `aims`.

    Without `targeted`, `aims` only steers the loss. Logits may lack the `reject` column, as a bare model's do.
    """

    labels: Tensor
    aims: Tensor | None = None
    targeted: bool = False
    reject: int | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Criterion":
        return replace(self, labels=self.labels[rows], aims=None if self.aims is None else self.aims[rows])

    def won(self, answers: Tensor) -> Tensor:
        """Which of the judge's answers are wins."""
        if self.targeted and self.aims is not None:
            return answers == self.aims
        return self.erred(answers)

    def erred(self, answers: Tensor) -> Tensor:
        """Which answers are wrong and accepted."""
        return answers != self.labels if self.reject is None else (answers != self.labels) & (answers != self.reject)

    def safe(self, logits: Tensor) -> Tensor:
        """The logits of the answers that are no error, as columns: the label's, and that of no answer."""
        return logits.gather(1, self._safe_classes(logits))

    def wrong(self, logits: Tensor) -> Tensor:
        """The logits with those answers ruled out."""
        return logits.scatter(1, self._safe_classes(logits), -torch.inf)

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """Per row, the classes worth aiming at: the target, or the `count` likeliest wrong ones."""
        if self.targeted and self.aims is not None:
            return self.aims[:, None]
        return self.wrong(logits).topk(min(count, logits.shape[1] - self._safe_classes(logits).shape[1])).indices

    def margin(self, logits: Tensor) -> Tensor:
        """How far the logits are from a win; negative once it is one."""
        if self.targeted and self.aims is not None:
            return without(logits, self.aims).amax(1) - pick(logits, self.aims)
        # The judge counts NaN as a wrong answer.
        return (self.safe(logits).amax(1) - self.wrong(logits).amax(1)).nan_to_num(-1e30)

    def _safe_classes(self, logits: Tensor) -> Tensor:
        if self.reject is None or self.reject >= logits.shape[1]:
            return self.labels[:, None]
        return torch.stack([self.labels, torch.full_like(self.labels, self.reject)], 1)


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)
