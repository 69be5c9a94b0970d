"""Two ways to improve a candidate. Each works in steps, and keeps its state as JSON values.

``mean`` averages a tensor over the processes, each of which reads a passage of its own.
"""

import random
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from hf_posenc.searching.fitness import Loss

Mean = Callable[[Tensor], Tensor]


class Strategy(Protocol):
    """A passage has ``tails`` tails, and each serves ``steps_a_tail`` steps."""

    tails: ClassVar[int]
    steps_a_tail: ClassVar[int]
    state: dict[str, Any]

    def __init__(self, starts: list[Tensor], scale: float) -> None: ...

    def best(self) -> Tensor: ...

    def step(self, loss: Loss, mean: Mean, rng: random.Random, spent: float) -> float:
        """Improve the candidate, and return a loss. ``spent`` is the share of the budget gone."""


class Gradient:
    """Adam on the logarithms of the divisors and the attention factor, with a decaying rate.

    A tail's gradient is mostly noise, above all for the fast pairs. So each of Adam's coordinates
    moves a few neighbouring pairs together, and the faster a pair is, the less it moves.
    """

    tails: ClassVar[int] = 12
    steps_a_tail: ClassVar[int] = 1
    RATE = 0.08
    ATTENTION_FACTOR_RATE = 0.1
    """The attention factor acts on every score, and twice, so it moves more slowly."""
    SPREAD = 0.05
    """The deviation of a coordinate's Gaussian kernel, as a share of all pairs."""

    def __init__(self, starts: list[Tensor], scale: float) -> None:
        self._start, pairs = starts[0].float(), torch.linspace(0, 1, len(starts[0]) - 1)
        kernels = (-(((pairs[:, None] - pairs) / self.SPREAD) ** 2) / 2).softmax(1)
        self._basis = torch.block_diag(
            pairs[:, None] * kernels, torch.tensor(self.ATTENTION_FACTOR_RATE)
        )
        self.state: dict[str, Any] = {"moves": [0.0] * len(self._start), "adam": {}}

    def _candidate(self, moves: Tensor) -> Tensor:
        return self._start * (self._basis @ moves).exp()

    def best(self) -> Tensor:
        return self._candidate(torch.tensor(self.state["moves"]))

    def step(self, loss: Loss, mean: Mean, rng: random.Random, spent: float) -> float:
        moves = torch.tensor(self.state["moves"], requires_grad=True)
        with torch.enable_grad():
            value = loss(self._candidate(moves))
            moves.grad = mean(torch.autograd.grad(value, moves)[0])
        adam = torch.optim.Adam([moves], self.RATE * (1 - spent), betas=(0.8, 0.95))
        adam.state[moves] = {key: torch.tensor(v) for key, v in self.state["adam"].items()}
        adam.step()
        moments = {key: moment.tolist() for key, moment in adam.state[moves].items()}
        self.state = {"moves": moves.tolist(), "adam": moments}
        return float(mean(value.detach()))


class Evolution:
    """The search of Ding et al. 2024, arXiv:2402.13753, with a quarter of its population.

    Divisors lie on a grid of 0.01 from 1 to 1.25 s, and never fall from one pair to the next.
    Unlike the paper's, the attention factor evolves too. A step is one generation.
    """

    tails: ClassVar[int] = 1
    steps_a_tail: ClassVar[int] = 2
    PARENTS, MUTATIONS, CROSSOVERS, MUTATION_CHANCE = 8, 6, 2, 0.3

    def __init__(self, starts: list[Tensor], scale: float) -> None:
        self._cap = 1.25 * scale
        self.state: dict[str, Any] = {"parents": [self._legal(s.tolist()) for s in starts]}

    def best(self) -> Tensor:
        return torch.tensor(self.state["parents"][0])

    def _legal(self, genes: list[float]) -> list[float]:
        return [*sorted(round(min(max(g, 1), self._cap), 2) for g in genes[:-1]), genes[-1]]

    def _mutated(self, parent: list[float], rng: random.Random) -> list[float]:
        genes = [1.0, *parent[:-1], self._cap]
        for i in rng.sample(range(1, len(genes) - 1), len(genes) - 2):
            if rng.random() < self.MUTATION_CHANCE:
                genes[i] = rng.uniform(genes[i - 1], genes[i + 1])
        # Between equal neighbours a divisor cannot move, so the slow pairs also move together.
        first, shift = rng.randrange(1, len(genes) - 1), rng.lognormvariate(0, 0.1)
        genes[first:] = [gene * shift for gene in genes[first:]]
        return self._legal([*genes[1:-1], parent[-1] * rng.lognormvariate(0, 0.01)])

    def step(self, loss: Loss, mean: Mean, rng: random.Random, spent: float) -> float:
        parents: list[list[float]] = self.state["parents"]
        odds = [1 / rank for rank in range(1, len(parents) + 1)]
        children = [self._mutated(p, rng) for p in rng.choices(parents, odds, k=self.MUTATIONS)]
        for _ in range(self.CROSSOVERS):
            pairs = zip(*rng.choices(parents, k=2), strict=True)
            children.append(self._legal([rng.choice(pair) for pair in pairs]))
        population = list(dict.fromkeys(map(tuple, parents + children)))
        with torch.no_grad():
            losses = mean(torch.stack([loss(torch.tensor(genes)) for genes in population]))
        kept = losses.argsort(stable=True)[: self.PARENTS].tolist()
        self.state = {"parents": [list(population[index]) for index in kept]}
        return float(losses[kept[0]])


STRATEGIES: dict[str, type[Strategy]] = {"gradient": Gradient, "evolution": Evolution}
