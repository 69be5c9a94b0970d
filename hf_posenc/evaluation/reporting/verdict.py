"""Say what to use and up to what length, and then what to run to be sure of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from hf_posenc.evaluation.reporting.faults import fault_lines
from hf_posenc.evaluation.reporting.statistics import (
    PASSAGES_TO_TELL,
    Thresholds,
    effective_length,
    format_score,
    grouped,
    method_label,
    summary,
    where,
    wilson,
)
from hf_posenc.evaluation.results import Record
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS, REASONING, RETRIEVAL, RULER
from hf_posenc.evaluation.tasks.trial import FULL, NO_FILLER
from hf_posenc.lengths import format_length

_GROUPS = {RETRIEVAL: "retrieval", RULER: "RULER", PERPLEXITY: "perplexity", REASONING: "reasoning"}
_USUAL_GROWTH, _MOST_GROWTH = 4, 20


@dataclass(frozen=True)
class _Candidate:
    """One method on one model.

    Attributes:
        tasks: Its items of each task that tells anything. RULER's tasks count as one.
        lengths: By group, the effective length of the weakest task, whose name it holds too.
        answers: The summary of all its answers.
        longest: That of its answers at the longest length.
        losses: Its loss on each passage at the longest length.
    """

    name: str
    run: Record
    tasks: dict[str, list[Record]]
    lengths: dict[str, Record]
    answers: Record
    longest: Record
    losses: dict[int, float]

    @property
    def length(self) -> int | None:
        """How far it reads. Reasoning counts only where nothing else was run."""
        reading = [found["length"] for group, found in self.lengths.items() if group != REASONING]
        return min(reading, default=self.lengths.get(REASONING, {}).get("length"))

    @property
    def rank(self) -> tuple[float, ...]:
        count = self.answers["count"]
        score = (self.answers["score"] or 0) * count / (count + self.answers["out_of_memory"] or 1)
        loss = fmean(self.losses.values()) if self.losses else math.inf
        reasoning = self.lengths.get(REASONING, {}).get("length", 0)
        is_baseline = self.run["method"] == "none"
        return self.length or 0, reasoning, score, -loss, is_baseline, self.run["stock_loadable"]

    def beats(self, other: "_Candidate") -> bool:
        """Whether the trials show a difference: in all answers, or in those at the longest."""
        pairs = (self.answers, other.answers), (self.longest, other.longest)
        if any(ours.get("low", 0) > theirs.get("high", 1) for ours, theirs in pairs):
            return True
        shared = self.losses.keys() & other.losses.keys()
        lower = all(self.losses[index] < other.losses[index] for index in shared)
        return lower and len(shared) >= PASSAGES_TO_TELL

    @property
    def advice(self) -> str:
        """The words that follow "use"."""
        if self.length is None:
            return f"{self.name}, which scores {format_score(self.answers)} on your questions"
        return f"{self.name}, up to {format_length(self.length)} tokens"

    def evidence(self, group: str) -> str:
        """Its effective length in a group of tasks, and the score that ends it."""
        found = self.lengths[group]
        words = f"{self.name} {format_length(found['length'])}"
        longer = [item for item in self.tasks[found["task"]] if item["length"] > found["length"]]
        length = min((item["length"] for item in longer), default=0)
        if (cell := summary(where(longer, length=length)))["score"] is None:
            return words
        score, at = format_score(cell | {"group": group}), format_length(length)
        doubt = ", which may yet pass" * (found["at_most"] > found["length"])
        task = f" on {found['task']}" * (found["among"] > 1)
        if not found["length"]:
            words = f"{self.name} below {at}"
        return f"{words} ({score}{task} at {at}{doubt})"


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _candidate(run: Record, name: str, items: list[Record], limits: Thresholds) -> _Candidate:
    own = where(items, model=run["model"], method=run["method"], condition=FULL)
    own = [item | {"task": RULER} if item["group"] == RULER else item for item in own]
    own = [i for i in own if (i["model"], i["task"]) in limits or i["group"] == QUESTIONS]
    tasks = {task: members for (task,), members in grouped(own, "task").items()}
    lengths = {}
    for group in _GROUPS:
        each = [
            found | {"task": task}
            for task, members in tasks.items()
            if (found := effective_length(where(members, group=group), limits))
        ]
        if each:
            weakest = min(each, key=lambda found: (found["length"], found["at_most"]))
            lengths[group] = weakest | {"sure": all(f["sure"] for f in each), "among": len(each)}
    longest = where(own, length=max((item["length"] for item in own), default=0))
    answers, last = (summary([i for i in x if i["group"] != PERPLEXITY]) for x in (own, longest))
    losses = {item["index"]: item["loss"] for item in longest if "loss" in item}
    return _Candidate(name, run, tasks, lengths, answers, last, losses)


def verdict(
    runs: list[Record],
    items: list[Record],
    limits: Thresholds,
    trials: int,
    command: Callable[[int], str | None],
) -> list[str]:
    """Return the verdict as lines.

    Args:
        runs: As in the results.
        items: As in the results.
        limits: The score that each model must reach on each task.
        trials: The setting of this run.
        command: From a number of trials to the command that runs them, if there is one.
    """
    several = len(grouped(runs, "model")) > 1
    names = [
        ("the server" if run.get("endpoint") else f"`{method_label(runs, *key)}`")
        + f" on {run['model']}" * several
        for run, key in zip(runs, grouped(runs, "model", "method"), strict=True)
    ]
    # All models are ranked on the same tasks. One that cannot do a task meets another's threshold.
    shared = {(run["model"], task): v for run in runs for (_, task), v in limits.items()} | limits
    named = list(zip(runs, names, strict=True))
    ranked = [_candidate(run, name, items, shared) for run, name in named]
    ranked = [one for one in ranked if one.lengths or one.answers["count"]]
    ranked.sort(key=lambda one: one.rank, reverse=True)
    faults = [line for run, name in named for line in fault_lines(run, name, items)]
    if ranked:
        doubts = _doubts(ranked, shared, trials, command)
        lines = [*_advice(ranked), *faults, *doubts, *_evidence(ranked)]
    else:
        lines = ["No task tells anything, so there is no verdict.", *faults]
    for (model,), own in grouped(where(items, condition=NO_FILLER), "model").items():
        if idle := [task for (task,) in grouped(own, "task") if (model, task) not in limits]:
            lines.append(
                f"{model} is not clearly above chance on {_and(idle)} even without filler, so "
                f"{'that task tells' if len(idle) == 1 else 'those tasks tell'} nothing about it."
            )
    return lines


def _advice(ranked: list[_Candidate]) -> list[str]:
    best, *others = ranked
    tested = [item["length"] for items in best.tasks.values() for item in items]
    if best.length == 0:
        who = "No method passes" if others else f"{best.name[0].upper()}{best.name[1:]} fails"
        lines = [f"{who} even at {format_length(min(tested))} tokens, the shortest length tested."]
        lines[0] += f" {best.name} comes closest." * bool(others)
    elif best.length is None and not others:
        name = best.name[0].upper() + best.name[1:]
        return [f"{name} scores {format_score(best.answers)} on your questions."]
    else:
        lines = [f"Use {best.advice}{', the longest tested' * (best.length == max(tested))}."]
    if best.length == 0 or best.run.get("endpoint"):
        return lines
    stock = next((one for one in ranked if one.run["stock_loadable"]), None)
    if stock is best:
        lines[0] += " Stock runtimes can load it."
    elif stock and stock.length != 0:
        lines.append(f"It needs this plugin. For a stock runtime, use {stock.advice}.")
    else:
        lines.append("It needs this plugin, and no method that stock runtimes load has passed.")
    return lines


def _doubts(
    ranked: list[_Candidate], limits: Thresholds, trials: int, command: Callable[[int], str | None]
) -> list[str]:
    best, *others = ranked
    lines = [
        f"{other.name} has no greater effective length, but scores clearly higher in all or at "
        "the longest length."
        for other in others
        if other.beats(best)
    ]
    close = [other for other in others if not best.beats(other) and not other.beats(best)]
    rivals = _and([other.name for other in close]) if close else ""
    if not best.lengths:
        return lines + [f"The questions are too few to tell it from {rivals}."] * bool(close)
    settled = all(f["sure"] and f["at_most"] == f["length"] for f in best.lengths.values())
    # Where two methods are both sure of the same length, more trials would not change the advice.
    if settled and all(
        found["at_most"] <= best.lengths.get(group, found)["length"]
        for other in close
        for group, found in other.lengths.items()
    ):
        return lines + [f"This run does not tell it from {rivals}."] * bool(close)
    open_points = ["confirm that"] * (not settled) + [f"tell it from {rivals}"] * bool(close)
    more = _trials_to_confirm(best, limits, trials)
    again = command(more)
    return [
        *lines,
        f"The trials are too few to {', or to '.join(open_points)}. To be sure, "
        + ("run:" if again else f"evaluate again with trials={more}."),
        *([f"  {again}"] if again else []),
    ]


def _trials_to_confirm(best: _Candidate, limits: Thresholds, trials: int) -> int:
    """Return the trials at which intervals around the same scores would clear their thresholds."""
    needed = [2 * trials]
    for task, items in best.tasks.items():
        if (found := effective_length(items, limits)) is None:
            continue
        threshold = limits[best.run["model"], task]
        for (length,), members in grouped(items, "length").items():
            if length > found["at_most"]:
                continue
            if "low" not in (cell := summary(members)):
                needed.append(PASSAGES_TO_TELL)
                continue
            for count in range(trials, _MOST_GROWTH * trials + 1):
                size = cell["sample_size"] * count / trials
                low, high = wilson(cell["score"] * size, size)
                if not low < threshold <= high:
                    break
            else:
                count = _USUAL_GROWTH * trials
            needed.append(count)
    return max(needed)


def _evidence(ranked: list[_Candidate]) -> list[str]:
    def marked(one: _Candidate, words: str) -> str:
        return "baseline " * (one.run["method"] == "none" and len(ranked) > 1) + words

    lines = [
        f"Effective length for {title}: {'; '.join(each)}."
        for group, title in _GROUPS.items()
        if (each := [marked(one, one.evidence(group)) for one in ranked if group in one.lengths])
    ]
    cells = [(one, summary(one.tasks.get(QUESTIONS, []))) for one in ranked]
    each = [marked(one, f"{one.name} {format_score(c)}") for one, c in cells if c["count"]]
    if each and (lines or len(each) > 1):
        lines.append(f"Your questions: {'; '.join(each)}.")
    return lines
