"""Put one trial to a model."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks import scoring
from hf_posenc.evaluation.tasks.item import QUESTIONS, Item
from hf_posenc.evaluation.tasks.plan import Trial
from hf_posenc.evaluation.tasks.prompts import Prompt, Prompter
from hf_posenc.forward.prefix_cache import PrefixCache

DONE, CUT_OFF, OUT_OF_MEMORY = "done", "cut-off", "out-of-memory"


class Answerer:
    """Greedy answers and likelihoods from one model, under the scheme that is in force."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.cache, self._prompter = PrefixCache(model), prompter
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._ends = {
            prompter.tokenizer.eos_token_id,
            *(ends if isinstance(ends, list) else [ends]),
        }
        self._written: tuple[Tensor, list[int]] | None = None

    def forget(self) -> None:
        """Drop all that is kept from earlier trials."""
        self.cache.reset()
        self._written = None

    def answer(self, trial: Trial) -> dict[str, Any]:
        """Return the outcome of a trial."""
        if trial.item is not None and not trial.item.choices:
            return self._write(trial, trial.item)
        self._written = None
        if trial.item is None:
            return {"status": DONE, "loss": self._loss(trial), "scored_tokens": trial.tokens}
        return self._choose(trial, trial.item)

    def _read(self, prompt: Prompt) -> Tensor:
        (logits,) = self.cache.prefill(prompt.ids, sharing=max(prompt.offsets, default=None))
        return _finite(logits)

    def _greedy(self, prompt: Prompt) -> Iterator[int]:
        """Yield the tokens that follow. Controls without premises often repeat one prompt."""
        if self._written is None or not torch.equal(self._written[0], prompt.ids):
            self._written = prompt.ids, [int(self._read(prompt).argmax())]
        tokens = self._written[1]
        for index in itertools.count():
            if index == len(tokens):
                tokens.append(int(self.cache.extend(tokens[-1:]).argmax()))
            yield tokens[index]

    def _loss(self, trial: Trial) -> float:
        ids, total = trial.prompt.ids, 0.0
        targets = ids[-trial.tokens :]
        for logits in self.cache.prefill(ids[:-1], trial.tokens, sharing=0):
            total -= _likelihood(logits, targets[: len(logits)].tolist())
            targets = targets[len(logits) :]
        return total / trial.tokens

    def _choose(self, trial: Trial, item: Item) -> dict[str, Any]:
        first, likelihoods = self._read(trial.prompt), {}
        for choice, ids in zip(item.choices, trial.prompt.choices, strict=True):
            rest = [self.cache.extend(ids[:-1])] if len(ids) > 1 else []
            likelihoods[choice] = _likelihood(torch.cat([first, *rest]), ids)
            self.cache.crop(len(trial.prompt.ids))
        best = max(likelihoods, key=likelihoods.__getitem__)
        outcome = {"status": DONE, "answer": best, "correct": best in item.answers}
        return outcome | {"log_likelihoods": likelihoods}

    def _write(self, trial: Trial, item: Item) -> dict[str, Any]:
        own = trial.group == QUESTIONS
        # One answer ends with its sentence, so that listing every candidate earns nothing.
        begun = bool(item.prefix) and not self._prompter.thinks
        one = begun and len(item.answers) == 1 and not scoring.SENTENCE.match(item.answers[0])
        end = scoring.LINE if own else scoring.SENTENCE if one else None
        ids: list[int] = []
        written, text, ended = "", None, False
        for token in self._greedy(trial.prompt):
            if ended := token in self._ends:
                break
            ids.append(token)
            written = self._decode(ids)
            text = scoring.without_thinking(scoring.THINK * self._prompter.thinks + written)
            if end and text and (match := end.match(text)):
                text, ended = match[0], True
            if ended or len(ids) == trial.tokens:
                break
        if own:
            scores = {
                "correct": scoring.exact_match(text or "", item.answers),
                "f1": scoring.f1(text or "", item.answers),
            }
        else:
            scores = {"correct": scoring.gives(text or "", item.answers)}
        whole = ended or scores["correct"] or (not own and scoring.SENTENCE.match(text or ""))
        answer = (written if text is None else text).strip()
        return {"status": DONE if whole else CUT_OFF, "answer": answer, **scores}

    def _decode(self, ids: list[int]) -> str:
        tokenizer = self._prompter.tokenizer
        text: str = tokenizer.decode(ids)
        for special in set(tokenizer.all_special_tokens) - {scoring.THINK, scoring.UNTHINK}:
            text = text.replace(special, " ")
        return text


def _finite(logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise InputError("The model's logits are not numbers. In float16, try bfloat16 or float32.")
    return logits


def _likelihood(logits: Tensor, ids: list[int]) -> float:
    """The summed log-probability of each token under the row of logits before it."""
    targets = torch.tensor(ids, device=logits.device)
    return -float(torch.nn.functional.cross_entropy(_finite(logits), targets, reduction="sum"))
