"""Cut a recipe's sources into sequences, hold some out, and put the rest in a seeded order."""

import hashlib
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hf_posenc.data import text
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.prompts import Prompter
from hf_posenc.training.documents import Tokens, conversation_tokens
from hf_posenc.training.recipe import Data, Source

MOST_TOKENS = 2**31
"""The limit on the tokens of a run, whose text is held in memory."""
LEFT_OUT = {
    "too_short": "shorter than data.min_length",
    "no_reply": "conversations with no reply",
    "too_long": "conversations longer than a sequence",
}
_LEAST_READ = 2**21


class Corpus:
    """``count`` sequences of up to ``length`` tokens in ``order``, and those ``held_out``.

    A source is read only as far as the run needs, but for two million tokens at least, so that a
    short run still draws from many documents. It starts again when it runs out.
    """

    def __init__(self, data: Data, tokenizer: Any, length: int, count: int, seed: int) -> None:
        if count * length > MOST_TOKENS:
            raise InputError(
                f"This run would take {count * length:,} tokens, above the limit of {MOST_TOKENS:,}"
            )
        self._data, self._length, self.prompter = data, length, Prompter(tokenizer, chat=False)
        self.left_out: Counter[str] = Counter()
        self.held_out: list[Tokens] = []
        sources: list[Source | None] = [*data.sources] or [None]
        rng = random.Random(seed)
        weights = [source.weight if source else 1 for source in sources]
        choices = rng.choices(range(len(sources)), weights, k=count)
        streams, self.sources = [], []
        for index, source in enumerate(sources):
            name, used = source.text if source else "the built-in text", choices.count(index)
            pieces, whole = self._read(source, name, used)
            if held := math.ceil(data.held_out * len(pieces)):
                pieces, self.held_out = pieces[:-held], self.held_out + pieces[-held:]
            if not pieces:
                raise InputError(f"{name} is too short to hold a part of it out")
            streams.append(_shuffled(pieces, random.Random(rng.random())))
            self.sources.append(
                {"text": name, "sequences": len(pieces), "drawn": used, "read_whole": whole}
            )
        self.order = [next(streams[choice]) for choice in choices]

    @property
    def digest(self) -> str:
        """A hash of all tokens, and of which are scored."""
        found = hashlib.sha256()
        for sequence in self.order + self.held_out:
            found.update(sequence.ids.numpy().tobytes() + sequence.scored.numpy().tobytes())
        return found.hexdigest()[:16]

    def _read(self, source: Source | None, name: str, used: int) -> tuple[list[Tokens], bool]:
        """Return the first sequences of a source, and whether they are all that it has."""
        wanted = used / (1 - self._data.held_out) + 1
        pieces: list[Tokens] = []
        total = 0
        for piece in self._pieces(source):
            if len(pieces) >= wanted and total >= _LEAST_READ:
                return pieces, False
            if piece.scored[1:].any():
                pieces.append(piece)
                total += len(piece)
        if not pieces:
            causes = "".join(f"; {n} {LEFT_OUT[cause]}" for cause, n in self.left_out.items())
            raise InputError(f"{name} holds nothing to train on{causes}")
        return pieces, True

    def _pieces(self, source: Source | None) -> Iterator[Tokens]:
        """A document goes on in the next sequence. A conversation is never cut."""
        start = Tokens.of(self.prompter.start, scored=False)
        parts: list[Tokens] = []
        room = self._length
        for tokens, whole in self._documents(source):
            while len(tokens):
                if parts and (room == 0 or (whole and len(tokens) > room)):
                    yield Tokens.joined(parts)
                    parts, room = [], self._length
                if not parts and not whole:
                    parts, room = [start], room - len(start)
                parts.append(tokens[:room])
                tokens, room = tokens[room:], room - len(parts[-1])
            room *= self._data.join
        if parts:
            yield Tokens.joined(parts)

    def _documents(self, source: Source | None) -> Iterator[tuple[Tokens, bool]]:
        tokenizer = self.prompter.tokenizer
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        built_in = (("", document) for document in text.built_in(training=True))
        for where, entry in text.entries(source.text, source.text_column) if source else built_in:
            if isinstance(entry, str):
                tokens = Tokens.of(self.prompter.encode(entry) + end)
            else:
                tokens = conversation_tokens(entry, tokenizer, where)
            if len(tokens) < self._data.min_length:
                self.left_out["too_short"] += 1
            elif not tokens.scored.any():
                self.left_out["no_reply"] += 1
            elif isinstance(entry, list) and len(tokens) > self._length:
                self.left_out["too_long"] += 1
            else:
                yield tokens, isinstance(entry, list)


def _shuffled(pieces: list[Tokens], rng: random.Random) -> Iterator[Tokens]:
    return itertools.chain.from_iterable(rng.sample(pieces, len(pieces)) for _ in itertools.count())
