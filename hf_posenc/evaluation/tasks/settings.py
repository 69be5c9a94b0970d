"""A run's checked settings, apart from its models and methods."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_posenc import checks
from hf_posenc.data import text
from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks import catalog, filler
from hf_posenc.evaluation.tasks.item import QUESTIONS
from hf_posenc.evaluation.tasks.questions import QuestionSet, Scorer
from hf_posenc.lengths import parse_lengths
from hf_posenc.schemes.specs import listed

MOST_TRIALS = 10_000
MOST_TOKENS = 2**30
"""The limit on the tokens of all prompts for one method, which are held in memory."""
_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN = 2_000_000, 8


@dataclass(frozen=True)
class Settings:
    """What decides the prompts. ``texts`` holds the part of the filler text that is used."""

    tasks: dict[str, Any]
    questions: QuestionSet | None
    lengths: list[int]
    depths: list[float]
    trials: int
    seed: int
    chat: bool | None
    system_prompt: str | None
    max_new_tokens: int | None
    text: str | None
    text_column: str | None
    texts: list[str]
    text_cut: bool

    @classmethod
    def check(
        cls,
        *,
        lengths: Any,
        depths: Any,
        trials: int,
        tasks: Any = None,
        questions: checks.PathLike | None = None,
        columns: str | Mapping[str, str] | None = None,
        prompt_template: str | None = None,
        scorer: str | Scorer | None = None,
        system_prompt: str | None = None,
        seed: int = 0,
        chat: bool | None = None,
        max_new_tokens: int | None = None,
        source: checks.PathLike | None = None,
        column: str | None = None,
    ) -> "Settings":
        """Check the arguments of ``evaluate``, and read their files.

        ``source`` and ``column`` are its ``text`` and ``text_column``.

        Raises:
            InputError: An argument or a file cannot be used.
        """
        given = {"`columns`": columns, "prompt_template": prompt_template, "`scorer`": scorer}
        if questions is None and (unused := [k for k, v in given.items() if v is not None]):
            raise InputError(f"{unused[0]} goes with `questions`")
        if not isinstance(system_prompt, str | None):
            raise InputError(f"system_prompt must be text; got {system_prompt!r}")
        own = None
        if questions is not None:
            own = QuestionSet.read(questions, columns, prompt_template, scorer)
        if tasks is not None:
            tasks = catalog.choose_tasks(tasks)
        else:
            tasks = {} if own else catalog.choose_tasks("passkey")
        if own and QUESTIONS in tasks:
            raise InputError(f"The name {QUESTIONS!r} is taken by the file of questions")
        lengths = parse_lengths(lengths)
        depths = sorted({_depth(depth) for depth in listed(depths, "depths")})
        trials = checks.whole(trials, "trials", at_most=MOST_TRIALS)
        if (total := sum(lengths) * len(depths) * trials * len(tasks)) > MOST_TOKENS:
            raise InputError(
                f"These prompts would hold {total:,} tokens, above the limit of {MOST_TOKENS:,} "
                "for one run. Use fewer lengths, depths, trials or tasks."
            )
        if max_new_tokens is not None:
            max_new_tokens = checks.whole(max_new_tokens, "max_new_tokens")
        checks.column_has_text(column, source)
        documents = text.built_in() if source is None else text.documents(source, column)
        wanted = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * lengths[-1] * trials)
        texts = filler.gather(documents, wanted)
        return cls(
            tasks=tasks,
            questions=own,
            lengths=lengths,
            depths=depths,
            trials=trials,
            seed=checks.whole(seed, "seed", at_least=0),
            chat=None if chat is None else checks.flag(chat, "chat"),
            system_prompt=system_prompt,
            max_new_tokens=max_new_tokens,
            text=None if source is None else str(source),
            text_column=column,
            texts=texts,
            text_cut=sum(map(len, texts)) >= wanted,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, with hashes in place of the users' texts."""
        plain = ("lengths", "depths", "trials", "seed", "chat", "max_new_tokens", "text_column")
        own = self.questions
        return {
            "tasks": {label: _options(task) for label, task in self.tasks.items()},
            **{name: getattr(self, name) for name in plain},
            "system_prompt": self.system_prompt,
            "columns": (own and own.columns) or None,
            "prompt_template": own and own.template,
            "scorer": own and own.scorer_name,
            # A longer run reads on, so the hash is of the part that every run reads.
            "text_sha256": filler.digest(filler.gather(self.texts, _LEAST_CHARACTERS)),
            "questions_sha256": own and own.digest,
        }


def _options(task: Any) -> dict[str, Any]:
    return dataclasses.asdict(task) if type(task) in catalog.TASKS.values() else {}


def _depth(value: Any) -> float:
    with contextlib.suppress(ValueError):
        text = str(value).strip()
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    raise InputError(f"A depth is a share from 0 to 1, such as 0.5 or 50%; got {value!r}")
