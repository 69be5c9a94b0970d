"""The examples of a run, in order. Each follows from the seed and its index alone."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_posenc.errors import InputError
from hf_posenc.forward.loss import UNSCORED
from hf_posenc.training.corpus import Corpus
from hf_posenc.training.documents import Tokens
from hf_posenc.training.facts import look_alike_facts
from hf_posenc.training.look_alikes import LookAlikes, with_look_alikes
from hf_posenc.training.recall import looped, with_recall
from hf_posenc.training.recipe import Recipe
from hf_posenc.training.summary import DataSummary, Span

Example = dict[str, Tensor]
"""``input_ids``, and the ``targets`` that follow each, or for a tail only its last ones.

``distilled`` is false for the targets that answer a recall question. Those are certain, and a
teacher that retrieves weakly would pass on its doubt. A tail also has its number, as ``tail``.
"""
MOST_EXAMPLES = 2**24
_RECALL_POSITIONS = 12
"""At how many places a sequence has questions, unless it has tails."""
_LOOPED_SHARE = 0.4
"""The share of sequences with recall examples whose text is one short passage, repeated."""
_LATE_POWER = 0.4
"""With questions and facts spread evenly, only 3% would span three quarters of the length."""
_QUESTION_SHARE = 0.6
"""The share of a tail that questions on look-alikes may take. The rest stays ordinary text."""
_POSE_QUESTION_SHARE = 1 / 3
"""The share of a sequence under PoSE that questions on look-alikes may take, at its end."""
_SHORTER_SHARE = 0.3
"""The share of such sequences that span less than the target, so that every band is trained."""


def plain_example(sequence: Tokens, answers: Iterable[slice] = ()) -> Example:
    """Return a whole sequence at its own positions."""
    targets = torch.where(sequence.scored, sequence.ids, UNSCORED).long().roll(-1)
    targets[-1] = UNSCORED
    distilled = torch.ones_like(sequence.scored)
    for answer in answers:
        distilled[answer] = False
    return {"input_ids": sequence.ids.long(), "targets": targets, "distilled": distilled.roll(-1)}


def skipped_positions(length: int, target: int, rng: random.Random) -> Tensor:
    """PoSE: two runs of positions with a jump between them. Zhu et al. 2023, arXiv:2309.10400."""
    positions = torch.arange(length)
    positions[rng.randint(1, max(length // 2, 1)) :] += rng.randint(0, target - length)
    return positions


def spread_positions(length: int, facts: list[slice], span: int, rng: random.Random) -> Tensor:
    """PoSE with a jump before each fact and one after the last, as if long text stood between."""
    # A jump falls halfway between two facts, so that each has a little text before it.
    stops = [1, *(fact.stop for fact in facts)]
    cuts = [(stop + fact.start) // 2 for stop, fact in zip(stops, facts, strict=False)]
    skips = sorted(rng.randint(0, span - length) for _ in cuts)
    skipped = torch.zeros(length, dtype=torch.long)
    for cut, skip in zip([*cuts, stops[-1]], [*skips, span - length], strict=True):
        skipped[cut:] = skip
    return torch.arange(length) + skipped


def tail_ends(sequence: Tokens, count: int, rng: random.Random, power: float = 1) -> list[int]:
    """Return ends that are spread over the scored tokens, the last at the very end.

    They are spread evenly, or with a ``power`` below 1, more densely towards the end.
    """
    # The first token is never predicted, and an end lies one past its last token.
    possible = (sequence.scored[1:].nonzero().flatten() + 2).tolist()
    phase = rng.random()
    quantiles = [((n + phase) / count) ** power for n in range(count - 1)]
    return [possible[int(quantile * len(possible))] for quantile in quantiles] + possible[-1:]


def _filler(sequence: Tokens, rng: random.Random) -> Tokens:
    """Return the text over which recall examples are written."""
    return looped(sequence, rng) if rng.random() < _LOOPED_SHARE else sequence


class Examples(torch.utils.data.Dataset[Example]):
    """All examples of a run, whatever its epochs, in the order in which Trainer takes them.

    Processes take examples in turn, and the tails of one sequence all go to the same process.

    Args:
        recipe: The run's recipe.
        tokenizer: The model's tokenizer.
        length: The most tokens in a sequence.
        target: The length that skipped positions span.
        processes: How many processes take examples of their own: the data-parallel size.

    Raises:
        InputError: A source cannot be read, or the run is too large.
    """

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        target: int,
        processes: int,
    ) -> None:
        trainer = recipe.trainer
        self._recipe, self._target, self._processes = recipe, target, processes
        self.tails = recipe.batches.tails if recipe.batches.kind == "tails" else 1
        # The examples that one process takes in one step.
        each = trainer.per_device_train_batch_size * trainer.gradient_accumulation_steps
        self._seed = trainer.passed_on.get("data_seed", trainer.seed)

        def steps(epoch_size: int) -> int:
            if trainer.epochs is None:
                return trainer.max_steps
            return math.ceil(trainer.epochs * epoch_size * self.tails / (each * processes))

        def sequences(epoch_size: int = 0) -> int:
            count = steps(epoch_size) * each * processes
            if count > MOST_EXAMPLES:
                raise InputError(
                    f"This run would take {count:,} examples, above the limit of {MOST_EXAMPLES:,}"
                )
            return math.ceil(steps(epoch_size) * each / self.tails) * processes

        shuffle = trainer.passed_on.get("train_sampling_strategy") != "sequential"
        count = sequences() if trainer.epochs is None else sequences
        self.corpus = Corpus(recipe.data, tokenizer, length, count, self._seed, shuffle=shuffle)
        self.steps = steps(self.corpus.epoch_size)
        self.steps_per_epoch = self.corpus.epoch_size * self.tails / (each * processes)
        self._count = self.steps * each * processes
        self._latest: tuple[int, list[Example]] = (-1, [])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        turn, rank = divmod(index, self._processes)
        number = turn // self.tails * self._processes + rank
        if self._latest[0] != number:
            self._latest = number, list(self._examples(number))
        return self._latest[1][turn % self.tails]

    def _examples(self, number: int) -> Iterator[Example]:
        recipe, sequence = self._recipe, self.corpus.order[number]
        rng, kind = random.Random(f"{self._seed} {number}"), recipe.batches.kind
        # Writing over a conversation would break its template.
        recall = rng.random() < recipe.data.recall and sequence.scored[1:].all()
        count = self.tails if kind == "tails" else _RECALL_POSITIONS
        ends = tail_ends(sequence, count, rng, _LATE_POWER if recall else 1)
        answers: list[slice] = []
        facts: list[slice] = []
        if recall and recipe.data.look_alikes:
            sequence, facts, answers = self._with_look_alikes(sequence, ends, rng)
        elif recall:
            encode = self.corpus.prompter.encode
            filler = _filler(sequence, rng)
            sequence, answers = with_recall(filler, ends, encode, rng, extremes=True)
        whole = plain_example(sequence, answers)
        if kind == "pose" and facts:
            span = self._target
            # The first sequence spans the target, so that a run of one step passes the window too.
            if rng.random() < _SHORTER_SHARE and number > 0:
                span = round(len(sequence) * (span / len(sequence)) ** rng.random())
            whole["position_ids"] = spread_positions(len(sequence), facts, span, rng)
        elif kind == "pose":
            whole["position_ids"] = skipped_positions(len(sequence), self._target, rng)
        if kind != "tails":
            yield whole
            return
        for index, end in enumerate(ends):
            # The last token stays in as an input, so that the tail reaches the last position.
            tail = slice(max(end - recipe.batches.tail_length, 0), end)
            yield {
                "input_ids": whole["input_ids"][:end],
                "targets": whole["targets"][tail],
                "distilled": whole["distilled"][tail],
                "tail": torch.tensor([index]),
            }

    def _with_look_alikes(
        self, sequence: Tokens, ends: list[int], rng: random.Random
    ) -> LookAlikes:
        batches, prompter = self._recipe.batches, self.corpus.prompter
        if batches.kind == "pose":
            # The questions come last, so that the jumps can put every fact far from them.
            ends, room = [len(sequence)], int(_POSE_QUESTION_SHARE * len(sequence))
        else:
            # In a short sequence the questions must leave room for the facts.
            room = min(int(_QUESTION_SHARE * batches.tail_length), len(sequence) // len(ends))
        text = prompter.tokenizer.decode(sequence.ids, skip_special_tokens=True)
        facts = look_alike_facts(self._recipe.data.look_alikes, text, rng)
        filler = _filler(sequence, rng)
        return with_look_alikes(filler, facts, ends, prompter.encode, rng, room=room)

    def first(self) -> list[Span]:
        """Return the first sequence as the model sees it, in scored and unscored spans of text."""
        # Of the tails that the run takes from it, the last holds the most of the sequence.
        last_tail = min(self.tails, len(self) // self._processes) - 1
        example = self[last_tail * self._processes]
        ids = example["input_ids"].tolist()
        marks = (example["targets"] != UNSCORED).tolist()
        # A target is the token after its input.
        scored = [False] * (len(ids) - len(marks) + 1) + marks[:-1]
        runs = itertools.groupby(zip(ids, scored, strict=True), lambda pair: pair[1])
        decode = self.corpus.prompter.tokenizer.decode
        return [{"text": decode([token for token, _ in run]), "scored": s} for s, run in runs]

    def summary(self) -> DataSummary:
        """Return what the run really holds."""
        largest = scored = 0
        for example in map(self.__getitem__, range(len(self))):
            positions = example.get("position_ids")
            last = len(example["input_ids"]) - 1 if positions is None else int(positions[-1])
            largest = max(largest, last)
            scored += int((example["targets"] != UNSCORED).sum())
        lengths = sorted(map(len, self.corpus.order))
        return {
            "sequences": len(lengths),
            "shortest": lengths[0],
            "median": lengths[len(lengths) // 2],
            "longest": lengths[-1],
            "largest_position": largest,
            "tokens": sum(lengths),
            "scored_tokens": scored,
            "held_out_sequences": len(self.corpus.held_out),
            "sources": self.corpus.sources,
            "left_out": dict(self.corpus.left_out),
            "tokens_hash": self.corpus.digest,
        }


def collate(examples: list[Example]) -> Example:
    """Pad on the right, where a causal model needs no mask for it.

    The targets get Trainer's name for labels that are already shifted, ``shift_labels``.
    """
    batch = {}
    for key in examples[0]:
        rows = [example[key] for example in examples]
        padding = UNSCORED if key == "targets" else 0
        batch[key] = pad_sequence(rows, batch_first=True, padding_value=padding)
    batch["shift_labels"] = batch.pop("targets")
    if "position_ids" in batch:
        # With no mask, transformers takes a jump in the positions for a new document.
        ones = [torch.ones_like(example["input_ids"]) for example in examples]
        batch["attention_mask"] = pad_sequence(ones, batch_first=True)
    return batch
