"""A trial: one prompt, where it counts in the results, and how its answer is graded."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hf_posenc.evaluation.tasks.item import Item
from hf_posenc.evaluation.tasks.prompts import Prompt
from hf_posenc.evaluation.tasks.scoring import Grader

FULL, NO_FILLER, NO_PREMISES, SHORT = "full", "no-filler", "no-premises", "short"
IN_WINDOW = "in-window"
"""Perplexity's control, where every length lies past the window."""
KEY = ("task", "condition", "length", "depth", "index")
THINKING_TOKENS = 1024
_EXCERPT = 300


@dataclass(frozen=True, eq=False)
class Trial:
    """One prompt of a task.

    Attributes:
        condition: ``FULL``, or the name of a control.
        tokens: The most tokens that may be written. With no grader, the count of the prompt's
            last tokens whose loss is measured.
        item: What the prompt was built from, if the task draws items.
        details: What the results record of the trial, beside its key and its outcome.
    """

    task: str
    group: str
    condition: str
    length: int | None
    depth: float | None
    index: int
    prompt: Prompt
    tokens: int
    grader: Grader | None = None
    item: Item | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> dict[str, Any]:
        """What tells this trial from the others of a run."""
        return {name: getattr(self, name) for name in KEY}

    @property
    def record(self) -> dict[str, Any]:
        """What the results hold of this trial before it is answered."""
        known = {"group": self.group, "prompt_tokens": len(self.prompt.ids)}
        graded = {"expected": list(self.grader.answers)} if self.grader else {}
        return self.key | known | self.details | graded

    @property
    def total_tokens(self) -> int:
        """The length of the prompt with its longest answer."""
        answer = max(map(len, self.prompt.choices), default=self.tokens) if self.grader else 0
        return len(self.prompt.ids) + answer

    @cached_property
    def request_hash(self) -> str:
        """A hash of all that the model is given. Trials with the same one get the same answer."""
        ending = self.grader and (self.grader.stop, self.grader.stops_once_right)
        asked = repr((self.prompt.choices, self.tokens, ending))
        return hashlib.sha256(self.prompt.ids.numpy().tobytes() + asked.encode()).hexdigest()[:16]


def excerpt(text: str, *, end: bool = False) -> str:
    """Return a text, or if it is long, its start or its end."""
    if len(text) <= _EXCERPT:
        return text
    return f"...{text[-_EXCERPT:]}" if end else f"{text[:_EXCERPT]}..."
