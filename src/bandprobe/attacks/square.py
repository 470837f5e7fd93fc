"""The Square attack (Andriushchenko et al., 2020), with a window of its own for every image."""

import bisect
import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bandprobe.attacks.problem import Attack, Found, Outcome, Problem, Walk
from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.rows import choose, row_norm
from bandprobe.threat.norms import L2, Budget, Linf
from bandprobe.threat.sparse import L0, L1, best_pixels

HALVE_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True, repr=False)
class Square(Attack):
    queries: int
    share: float = 0.8
    abreast: int = 1  # proposals per image and call, of which the best is kept
    needs_gradients = uses_gradients = False

    def run(self, problem: Problem) -> Outcome:
        return self.search(problem).outcome(problem)

    def cost(self) -> int:
        return self.queries

    def search(self, problem: Problem, start: Tensor | None = None) -> Found:
        region, draws = problem.region, problem.draws.fork("square")
        height, width = region.clean.shape[2:]
        if type(region.norm) not in _MOVES:
            raise InputError(f"Square has no moves for the {region.norm.title} norm. Use another attack.")
        first_pattern, propose = _MOVES[type(region.norm)]
        pattern = first_pattern(draws, region.clean) * region.eps if start is None else start
        walk = Walk(problem, pattern)
        walk.state["pattern"] = pattern

        for step in range(0, self.queries, self.abreast):
            copies = torch.arange(self.abreast if step else 1, device=walk.rows.device)
            everyone = torch.arange(len(walk), device=walk.rows.device)
            part, proposal = walk.problem, walk.state["pattern"]
            if len(copies) > 1:
                part, proposal = part[everyone.repeat(len(copies))], proposal.repeat(len(copies), 1, 1, 1)
                part = replace(part, draws=part.draws.split(copies.repeat_interleave(len(walk))))
            region = part.region
            if step:
                share = self.share / 2 ** bisect.bisect_left(HALVE_AFTER, step)
                side = min(max(1, round(math.sqrt(share * height * width))), height, width)
                proposal = propose(proposal, side, region.eps, part.draws.fork("square", step))
            unfiltered = region.band is None or region.latent
            point = region.project(proposal.clone()) if unfiltered else region.along(proposal, region.eps)
            margin, copy = part.margin(point, step).view(len(copies), -1).min(0)
            best = copy * len(walk) + everyone if len(copies) > 1 else slice(None)
            walk.point, better = point[best], margin < walk.found.margin[walk.rows]
            if region.band is None and isinstance(region.norm, L2):
                proposal = point  # so that the next move spends what clipping took away
            walk.state["pattern"] = choose(better, proposal[best], walk.state["pattern"])
            walk.visit(margin)
            if not len(walk):
                break
        return walk.found


def _window(corner: Tensor, side: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A square placed by two uniform numbers per row: its mask, and each row's and column's offset into it."""
    height, width = like.shape[-2:]
    rows = torch.arange(height, device=like.device) - (corner[:, :1] * (height - side + 1)).long()
    columns = torch.arange(width, device=like.device) - (corner[:, 1:] * (width - side + 1)).long()
    rows, columns = rows[:, None, :, None], columns[:, None, None, :]
    return ((rows >= 0) & (rows < side)) & ((columns >= 0) & (columns < side)), rows, columns


def _flipped(pattern: Tensor, side: int, eps: Budget, draws: Draws) -> Tensor:
    numbers = draws.uniform(2 + pattern.shape[1])
    window = _window(numbers[:, :2], side, pattern)[0]
    values = (numbers[:, 2:, None, None] - 0.5).sign().to(pattern) * eps
    # A proposal that changes nothing would waste its query.
    same = ~((pattern != values) & window).flatten(1).any(1)
    return torch.where(window, choose(same, -values, values), pattern)


def _moved(pattern: Tensor, side: int, eps: Budget, draws: Draws) -> Tensor:
    """Move the energy of one window into a two-lobed bump in another."""
    side = min(max(3, side | 1), *pattern.shape[-2:])
    numbers = draws.uniform(5 + pattern.shape[1])
    window, rows, columns = _window(numbers[:, :2], side, pattern)
    both = window | _window(numbers[:, 2:4], side, pattern)[0]
    bump, rows, columns = _bump(side).to(pattern), rows.clamp(0, side - 1), columns.clamp(0, side - 1)
    fresh = choose(numbers[:, 4] < 0.5, bump[rows, columns], bump[columns, rows])

    def norm(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=(2, 3), keepdim=True).clamp_min(1e-12)

    old = pattern * window
    new = fresh * window * (numbers[:, 5:, None, None] - 0.5).sign().to(pattern) + old / norm(old)
    unspent = (eps**2 - row_norm(pattern) ** 2).clamp_min(0) / pattern.shape[1]
    return pattern * ~both + new / norm(new) * (norm(pattern * both) ** 2 + unspent).sqrt()


@functools.lru_cache(maxsize=32)
def _bump(side: int) -> Tensor:
    """Two centre-peaked lobes of opposite sign, of unit norm."""

    def lobe(height: int) -> Tensor:
        ring = torch.maximum(
            (torch.arange(height) - height // 2).abs()[:, None], (torch.arange(side) - side // 2).abs()
        )
        tail_sums = (1 / torch.arange(1, side + 2) ** 2).flip(0).cumsum(0).flip(0)
        return tail_sums[ring] / tail_sums[ring].norm().clamp_min(1e-12)

    bump = torch.cat([lobe(side // 2), -lobe(side - side // 2)])
    return bump / bump.norm()


def _tiles(draws: Draws, like: Tensor) -> Tensor:
    channels, height, width = like.shape[1:]
    side = max(1, min(height, width) // 5)
    signs = draws.signs(channels, -(-height // side), -(-width // side)).to(like)
    tiled = torch.kron(signs, _bump(side).to(like)[None, None])[..., :height, :width]
    return tiled / row_norm(tiled)


def stripes(draws: Draws, like: Tensor) -> Tensor:
    return draws.signs(like.shape[1], 1, like.shape[3]).to(like).expand_as(like)


def _swapped(pattern: Tensor, side: int, pixels: Budget, draws: Draws) -> Tensor:
    """Sparse-RS (Croce et al., 2022): some changed pixels make way for new ones at corners of the colour cube."""
    luck, changed = draws.uniform(*pattern.shape[2:]).to(pattern), (pattern != 0).any(1)
    count = changed.flatten(1).sum(1).to(pattern)
    dropped = best_pixels(luck * changed, (count * side**2 / luck[0].numel() / 2).clamp_min(1)) & changed[:, None]
    missing = (torch.as_tensor(pixels).to(count).flatten() - count + dropped.flatten(1).sum(1)).clamp_min(1)
    colours = draws.fork("colours").signs(*pattern.shape[1:]).to(pattern)
    return pattern * ~dropped + colours * best_pixels(luck * ~changed, missing)


def _swapped_in_l1(pattern: Tensor, side: int, eps: Budget, draws: Draws) -> Tensor:
    return _swapped(pattern, side, 2 * eps / pattern.shape[1], draws)  # a value has about half its range to move in


def _blank(draws: Draws, like: Tensor) -> Tensor:
    return torch.zeros_like(like)


# For each norm, the pattern to start from and how to change a window of it.
_MOVES = {Linf: (stripes, _flipped), L2: (_tiles, _moved), L1: (_blank, _swapped_in_l1), L0: (_blank, _swapped)}
