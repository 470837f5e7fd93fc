"""Shortens L0 distances by scores. A gradient says which pixels matter, but little about their other colours."""

from dataclasses import replace

import torch
from torch import Tensor

from bandprobe.attacks import losses
from bandprobe.attacks.problem import Oracle, Walk
from bandprobe.attacks.wins import Wins
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, per_row, row_norm
from bandprobe.threat.norms import room
from bandprobe.threat.sparse import best_pixels

REFRESH, MEMORY = 12, 0.7  # proposals between gradients, and how much of the earlier ones' saliency stays
FOCUS = 4  # the power of its saliency by which a pixel is drawn. More tries the same few again and again
TRUST = 0.7  # how often a channel goes where the gradient points, and not to a random end of its range


def swap_pixels(wins: Wins, rows: Tensor, oracle: Oracle, patience: int) -> None:
    """Drop a pixel from each win, and swap the rest until it wins again. An image ends after `patience` failures."""
    rows = rows[wins.size[rows].isfinite() & (wins.size[rows] > 1)]
    wins.asked += 1
    problem = replace(wins.part(rows, wins.size[rows]), oracle=oracle).fork("swaps", wins.asked)
    walk = Walk(problem, problem.region.render(wins.point[rows]) - problem.region.clean)
    state = {"margin": torch.full_like(wins.size[rows], torch.inf), "idle": torch.zeros_like(rows)}
    walk.state = state | {
        "won": torch.ones_like(rows, dtype=torch.bool),
        "saliency": torch.zeros_like(walk.point[:, 0]),
    }
    while len(walk):
        problem, state = walk.problem, walk.state
        if walk.step % REFRESH == 0:
            state["gradient"] = gradient = problem.probe(walk.point, losses.margin, walk.step).gradient
            gains = (gradient.abs() * room(gradient, problem.region.clean)).sum(1)
            state["saliency"] = MEMORY * state["saliency"] + gains / row_norm(gains, torch.inf)
        proposal = _proposed(walk, problem.draws.fork(walk.step))
        margin = problem.margin(proposal, walk.step).to(state["margin"])
        taken = (margin < state["margin"]) | state["won"]
        walk.point, state["margin"] = choose(taken, proposal, walk.point), torch.where(taken, margin, state["margin"])
        state["won"], sizes = taken & problem.fooled(margin), problem.region.norm.size(walk.point)
        if len(claimed := state["won"].nonzero()[:, 0]):
            state["won"][claimed] = wins.test(rows[walk.rows[claimed]], walk.point[claimed], sizes[claimed])
        state["idle"], walk.step = torch.where(state["won"], 0, state["idle"] + 1), walk.step + 1
        walk.drop((state["idle"] >= patience) | (state["won"] & (sizes <= 1)))


def _proposed(walk: Walk, draws: Draws) -> Tensor:
    """One changed pixel is restored and, unless the point has just won, another goes to a corner of the colour cube."""
    state, clean, changed = walk.state, walk.problem.region.clean, (walk.point != 0).any(1)
    luck = draws.uniform(*clean.shape[2:]).to(clean)
    restored = best_pixels(luck * changed, 1)
    # The largest weight over an exponential variate is a draw in proportion to the weights.
    added = best_pixels(
        (state["saliency"] ** FOCUS + 1e-9) / -draws.fork("added").uniform(*luck.shape[1:]).log(), 1
    ) & ~per_row(state["won"], clean)
    # If the added pixel was changed already, it only gets another colour, and none is restored.
    restored &= ~per_row((added & changed[:, None]).flatten(1).any(1), clean)
    trusts, coins = draws.fork("colour").uniform(2, clean.shape[1], 1, 1).unbind(1)
    colour = torch.where(trusts < TRUST, state["gradient"] > 0, coins < 0.5).to(clean)
    return torch.where(added, colour - clean, walk.point * ~restored)
