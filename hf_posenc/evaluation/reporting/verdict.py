"""Say in plain words which method is best, how far it reads, and how sure that is."""

import math
from dataclasses import dataclass
from statistics import fmean

from hf_posenc.evaluation.reporting.statistics import (
    PASSAGES_TO_TELL,
    Record,
    grouped,
    method_label,
    reach,
    summary,
    where,
)
from hf_posenc.evaluation.running.local import OUT_OF_MEMORY
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS, REASONING, RETRIEVAL
from hf_posenc.evaluation.tasks.plan import FULL, NO_FILLER
from hf_posenc.lengths import format_length

Limits = dict[tuple[str, str], float]
_VERBS = {RETRIEVAL: "retrieves", PERPLEXITY: "keeps its perplexity", REASONING: "reasons"}


@dataclass(frozen=True)
class _Standing:
    """One method on one model."""

    name: str
    stock: bool
    reaches: dict[str, Record]
    answers: Record
    losses: dict[int, float]
    longest: Record

    @property
    def rank(self) -> tuple[float, ...]:
        far = {group: found["length"] for group, found in self.reaches.items()}
        reads = min((far[g] for g in (RETRIEVAL, PERPLEXITY) if g in far), default=0)
        accuracy = self.answers.get("correct", 0) / (
            self.answers["count"] + self.answers["out_of_memory"] or 1
        )
        loss = fmean(self.losses.values()) if self.losses else math.inf
        return reads, far.get(REASONING, 0), accuracy, -loss

    def beats(self, other: "_Standing") -> bool:
        """Whether the trials show a difference: in all answers, or in those at the longest."""
        pairs = (self.answers, other.answers), (self.longest, other.longest)
        if any(ours.get("low", 0) > theirs.get("high", 1) for ours, theirs in pairs):
            return True
        shared = self.losses.keys() & other.losses.keys()
        lower = all(self.losses[index] < other.losses[index] for index in shared)
        return lower and len(shared) >= PASSAGES_TO_TELL

    @property
    def how_far(self) -> str:
        parts = [
            f"{verb} up to {format_length(length)} tokens"
            if (length := self.reaches[group]["length"])
            else f"{verb} at no tested length"
            for group, verb in _VERBS.items()
            if group in self.reaches
        ]
        if not parts:
            return f"It answers {self.answers.get('correct', 0)} of {self.answers['count']}."
        sure = all(found["sure"] for found in self.reaches.values())
        return f"It {_and(parts)}" + ("." if sure else ", on too few trials to be sure of that.")


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _least_reach(items: list[Record], limits: Limits) -> Record | None:
    """A group of tasks reaches as far as its weakest one."""
    each = [found for own in grouped(items, "task").values() if (found := reach(own, limits))]
    if not each:
        return None
    return {"length": min(f["length"] for f in each), "sure": all(f["sure"] for f in each)}


def _standing(run: Record, name: str, items: list[Record], limits: Limits) -> _Standing:
    own = where(items, model=run["model"], method=run["method"], condition=FULL)
    own = [i for i in own if (i["model"], i["task"]) in limits or i["group"] == QUESTIONS]
    reaches = {g: found for g in _VERBS if (found := _least_reach(where(own, group=g), limits))}
    answers = [item for item in own if item["group"] != PERPLEXITY]
    longest = where(own, length=max((item["length"] for item in own), default=0))
    losses = {i["index"]: i["loss"] for i in longest if "loss" in i}
    last = summary([item for item in longest if item["group"] != PERPLEXITY])
    return _Standing(name, run["stock_loadable"], reaches, summary(answers), losses, last)


def verdict(runs: list[Record], items: list[Record], limits: Limits) -> list[str]:
    """Return the verdict as sentences."""
    several = len(grouped(runs, "model")) > 1
    names = [
        f"`{method_label(runs, run['model'], run['method'])}`" + f" on {run['model']}" * several
        for run in runs
    ]
    # All models are ranked on the same tasks. One that cannot do a task meets another's bar.
    shared = {(run["model"], task): bar for run in runs for (_, task), bar in limits.items()}
    named = list(zip(runs, names, strict=True))
    standings = [_standing(run, name, items, shared | limits) for run, name in named]
    ranked = sorted(standings, key=lambda standing: standing.rank, reverse=True)
    ranked = [standing for standing in ranked if standing.reaches or standing.answers["count"]]
    lines = _comparison(ranked) if ranked else ["No task tells anything, so there is no verdict."]
    failed = where(items, condition=FULL, status=OUT_OF_MEMORY)
    for run, name in named:
        own = where(failed, model=run["model"], method=run["method"])
        if lengths := [item["length"] for item in own]:
            lines.append(
                f"{name} ran out of memory at {format_length(min(lengths))} tokens, so it may "
                "read further than this run shows."
            )
    for (model,), own in grouped(where(items, condition=NO_FILLER), "model").items():
        if idle := [task for (task,) in grouped(own, "task") if (model, task) not in limits]:
            lines.append(
                f"{model} is not clearly above chance on {_and(idle)} even without filler, so "
                f"{'that task tells' if len(idle) == 1 else 'those tasks tell'} nothing about it."
            )
    return lines


def _comparison(ranked: list[_Standing]) -> list[str]:
    best, *others = ranked
    rivals = [other.name for other in others if other.beats(best)]
    close = [o.name for o in others if not best.beats(o) and o.name not in rivals]
    if not others:
        lines = [f"Only {best.name} was tested. {best.how_far}"]
    elif len(close) == len(others):
        lines = [
            "The trials are too few to tell the methods apart. "
            f"{best.name} {'is level with the next' if best.rank == others[0].rank else 'leads'}. "
            f"{best.how_far}"
        ]
    else:
        lines = [f"Best: {best.name}. {best.how_far}"]
        lines += [f"The trials are too few to tell it from {_and(close)}."] if close else []
    lines += [
        f"{name} holds no further, but scores clearly higher in all or at the longest length."
        for name in rivals
    ]
    stock = next((standing for standing in ranked if standing.stock), None)
    if stock is best:
        return [*lines, f"Stock runtimes can load {best.name}."]
    if stock is None:
        return [*lines, "Stock runtimes can load none of these methods."]
    return [*lines, f"Best that stock runtimes can load: {stock.name}. {stock.how_far}"]
