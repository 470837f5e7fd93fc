"""Randomised smoothing (Cohen et al., 2019)."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import straight_through
from bandprobe.defenses.contract import Defense, Pipeline

_NO_VOTE = -100.0  # stands for the logarithm of zero


class Smoothing(Defense):
    """The class with the most votes under Gaussian noise. Unless `alpha` is 1, a last output means no answer."""

    random = True

    def __init__(self, sigma: float, draws: int, alpha: float, seed: int | None) -> None:
        super().__init__()
        self.sigma, self.passes, self.seed, self.abstains = sigma, draws, seed, alpha < 1
        if self.abstains and 2 * 0.5**draws > alpha:
            raise InputError(f"Even {draws} unanimous votes cannot reach alpha={alpha:g}. Raise draws or alpha.")
        self.leads = _leads_needed(draws, alpha) if self.abstains else []

    def noisy_logits(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        """One draw per row of what lies behind the smoothing. The noise is not clipped."""
        if inner.defenses:
            inner = replace(inner, defenses=(inner.defenses[0].under_noise(self.sigma), *inner.defenses[1:]))
        return inner(images.add(draws.fork("noise").normal(*images.shape[1:]).to(images), alpha=self.sigma), draws)

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        def term(rows: Tensor, numbers: Tensor) -> Tensor:
            logits = self.noisy_logits(inner, images[rows], draws[rows].split(numbers))
            vote = F.one_hot(logits.argmax(1), logits.shape[1])
            return torch.cat([logits.log_softmax(1), _NO_VOTE * (1 - vote).to(logits)], 1)

        count = inner.draws_for(self.passes)
        total, votes = inner.average(term, images, count).chunk(2, 1)
        # Votes have no gradient, so they take that of the mean probabilities (Salman et al., 2019), which also break
        # their ties. An attacker's sketch has too few votes to go by.
        scores, votes = total.log_softmax(1), votes.detach().exp().round()
        if count == self.passes:
            scores = straight_through(torch.logaddexp(votes.log(), scores.detach() - 1) - np.log(count), scores)
        if not self.abstains:
            return scores
        leading = votes.topk(2).values.sum(1).long() if count == self.passes else [self.passes]
        return torch.cat([scores, scores.topk(2).values[:, 1:] + scores.new_tensor(self.leads)[leading, None]], 1)

    def review(self, inner: Pipeline, images: Tensor) -> list[str]:
        text = (
            "When its votes are in doubt, smoothing gives no answer, which is output {0}. On a clean image that is not "
            "correct. Under attack it is a win for the attacker, except with reject={0}."
        )
        return [text.format(inner.model.classes)] * self.abstains


def _leads_needed(draws: int, alpha: float) -> list[float]:
    """By the votes of the top two classes: the log-ratio between them from which a two-sided binomial test passes."""
    from scipy.stats import binom

    totals = np.arange(draws + 1)
    least = binom.isf(alpha / 2, totals, 0.5) + 1
    return list(np.log((least - 0.5) / np.maximum(totals - least + 0.5, 1e-3)).tolist())
