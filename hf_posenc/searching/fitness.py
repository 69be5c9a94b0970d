"""What a search minimises, measured on tails of a passage or on the whole of it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_posenc.errors import InputError
from hf_posenc.forward.loss import UNSCORED, token_losses
from hf_posenc.forward.tails import Prefix
from hf_posenc.patching.trials import UseScheme
from hf_posenc.searching.candidates import Candidate
from hf_posenc.training.batches import plain_example, tail_ends
from hf_posenc.training.documents import Tokens
from hf_posenc.training.recall import with_recall

FITNESSES = {"mixed": (1.0, 0.1), "perplexity": (1.0, 0.0), "needle": (0.0, 1.0)}
"""The weights of the mean loss on the text, and of that on the answers to needles."""
TAIL_LENGTH = 256
Loss = Callable[..., Tensor]
"""Maps a candidate, and optionally a count of start tokens, to its loss on one tail."""


@dataclass(frozen=True, eq=False)
class Passage:
    """``ids``, their ``targets``, and which of those answer a needle, all ``[N]``.

    Tails end at ``ends``, where the questions stand.
    """

    ids: Tensor
    targets: Tensor
    answers: Tensor
    ends: list[int]
    weights: tuple[float, float]

    @classmethod
    def of(
        cls, tokens: Tokens, first: int, tails: int, fitness: str, encode: Any, rng: random.Random
    ) -> "Passage":
        """Score the tokens from ``first`` on."""
        tokens = Tokens(tokens.ids, tokens.scored & (torch.arange(len(tokens)) >= first))
        if not tokens.scored.any():
            raise InputError("A passage has nothing to score past the window. Search on documents.")
        ends, answers = tail_ends(tokens, tails, rng), torch.zeros(len(tokens), dtype=torch.bool)
        if FITNESSES[fitness][1]:
            tokens, spans = with_recall(tokens, ends, encode, rng)
            if not spans:
                raise InputError(f"A needle does not fit in {len(tokens)} tokens")
            for span in spans:
                answers[span] = True
        example = plain_example(tokens)
        return cls(
            example["input_ids"], example["targets"], answers.roll(-1), ends, FITNESSES[fitness]
        )

    def _parts(self, losses: Tensor, span: slice) -> list[Tensor]:
        answers = self.answers[span][self.targets[span] != UNSCORED].to(losses.device)
        return [part.sum() / max(len(part), 1) for part in (losses[~answers], losses[answers])]

    def tails(self, model: Any, use: UseScheme, current: Callable[[], Tensor]) -> Iterator[Loss]:
        """Yield the loss of each tail. What comes before it is read under ``current()``."""
        prefix, ids = Prefix(model), self.ids[None].to(model.device)
        for end in self.ends:
            span = slice(max(end - min(TAIL_LENGTH, len(self.ids) // 4), 0), end)
            use(Candidate(vector=current().detach()))
            prefix.fill(ids[:, : span.start])

            def loss(candidate: Tensor, start_tokens: int = 0, span: slice = span) -> Tensor:
                use(Candidate(vector=candidate, start_tokens=start_tokens))
                losses = prefix.losses(ids[:, : span.stop], self.targets[None, span].to(ids))
                text, answers = self._parts(losses, span)
                return (self.weights[0] * text + self.weights[1] * answers).cpu()

            yield loss

    @torch.no_grad()
    def whole(self, model: Any) -> dict[str, float]:
        """Return the losses from one pass under the scheme in force, with nothing stale."""
        ids, targets = (x[None].to(model.device) for x in (self.ids, self.targets))
        losses = token_losses(model, targets, input_ids=ids, use_cache=False)
        text, answers = map(float, self._parts(losses, slice(None)))
        found = {"fitness": self.weights[0] * text + self.weights[1] * answers, "text_loss": text}
        return found | ({"needle_loss": answers} if self.weights[1] else {})
