"""Scores with their intervals, and how far each method holds."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import NormalDist, fmean
from typing import Any

from hf_posenc.evaluation.running.local import CUT_OFF, OUT_OF_MEMORY
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS
from hf_posenc.evaluation.tasks.plan import FULL, NO_FILLER, SHORT

Record = dict[str, Any]
KEPT_SHARE = 0.8
"""A length holds if the score keeps this share of its lead over chance without filler."""
PERPLEXITY_RATIO = 1.2
"""A length holds if perplexity is within this ratio of the model's best at the shortest length."""
PASSAGES_TO_TELL = 6
"""Two equal methods agree in sign on this many passages less than one time in twenty."""
_Z = NormalDist().inv_cdf(0.975)


def wilson(correct: int, count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share."""
    middle = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return max(middle - half, 0.0) if correct else 0.0, min(middle + half, 1.0)


def grouped(records: Iterable[Record], *names: str) -> dict[tuple[Any, ...], list[Record]]:
    """Group records by their values under some names, in the order of first appearance."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[name] for name in names)].append(record)
    return dict(groups)


def where(records: Iterable[Record], **values: Any) -> list[Record]:
    """Return the records that have these values."""
    return [r for r in records if all(r[name] == value for name, value in values.items())]


def summary(items: list[Record]) -> Record:
    """Return the accuracy or the perplexity of some items. An answer that was cut off is wrong."""
    ran = [item for item in items if item["status"] != OUT_OF_MEMORY]
    found: Record = {"count": len(ran), "out_of_memory": len(items) - len(ran), "score": None}
    if not ran:
        return found
    if "loss" in ran[0]:
        return found | {"score": math.exp(min(fmean(item["loss"] for item in ran), 700))}
    correct = sum(item["correct"] for item in ran)
    low, high = wilson(correct, len(ran))
    found |= {"score": correct / len(ran), "low": low, "high": high, "correct": correct}
    found |= {"chance": fmean(item["chance"] for item in ran)}
    found |= {"cut_off": len(where(ran, status=CUT_OFF))}
    return found | ({"f1": fmean(item["f1"] for item in ran)} if "f1" in ran[0] else {})


def cells(items: list[Record]) -> list[Record]:
    """Summarise each model, method, task, condition and length."""
    names = ("model", "method", "task", "group", "condition", "length")
    return [
        dict(zip(names, key, strict=True)) | summary(members)
        for key, members in grouped(items, *names).items()
    ]


def bars(all_cells: list[Record]) -> dict[tuple[str, str], float]:
    """Return the score that a length must reach, for each model and task that tells anything.

    A task tells nothing about a model that no method brings clearly above chance without filler.
    """
    found = {}
    scored = (c for c in all_cells if c["score"] is not None and c["condition"] != SHORT)
    for (model, task, group), own in grouped(scored, "model", "task", "group").items():
        if group == PERPLEXITY:
            shortest = where(own, length=min(cell["length"] for cell in own))
            found[model, task] = PERPLEXITY_RATIO * min(cell["score"] for cell in shortest)
        elif clear := [c for c in where(own, condition=NO_FILLER) if c["low"] > c["chance"]]:
            best = max(clear, key=lambda cell: cell["score"])
            found[model, task] = best["chance"] + KEPT_SHARE * (best["score"] - best["chance"])
    return found


def reach(items: list[Record], limits: dict[tuple[str, str], float]) -> Record | None:
    """Return the effective length of one method's items of one task.

    It is the longest length that holds along with all shorter ones, or else 0. It is ``sure``
    if the lower ends of the intervals hold too, or for perplexity, if there are enough passages.
    """
    items = [i for i in where(items, condition=FULL) if (i["model"], i["task"]) in limits]
    if not items or items[0]["group"] == QUESTIONS:
        return None
    found = {"length": 0, "sure": True}
    for (length,), members in sorted(grouped(items, "length").items()):
        cell, bar = summary(members), limits[items[0]["model"], items[0]["task"]]
        if cell["out_of_memory"]:
            break
        if items[0]["group"] == PERPLEXITY:
            if cell["score"] > bar:
                break
        elif cell["score"] < bar - 1e-9:
            break
        sure = cell["low"] >= bar if "low" in cell else cell["count"] >= PASSAGES_TO_TELL
        found = {"length": length, "sure": found["sure"] and sure}
    return found


def effective_lengths(items: list[Record], limits: dict[tuple[str, str], float]) -> list[Record]:
    """Return the effective length of each method on each task that tells anything."""
    return [
        {"model": model, "method": method, "task": task, **found}
        for (model, method, task), own in grouped(items, "model", "method", "task").items()
        if (found := reach(own, limits))
    ]


def short_prompt_changes(items: list[Record]) -> list[Record]:
    """Compare each method with ``none`` on short passages, and on the items without filler."""
    found = []
    for (model, method), own in grouped(items, "model", "method").items():
        sides = own, where(items, model=model, method="none")
        ours, base = (summary(where(side, condition=SHORT))["score"] for side in sides)
        if method != "none" and ours and base:
            after, before = (summary(where(side, condition=NO_FILLER))["score"] for side in sides)
            change = None if None in (after, before) else after - before
            names = {"model": model, "method": method}
            found.append(names | {"perplexity_ratio": ours / base, "accuracy_change": change})
    return found


def method_label(runs: list[Record], model: str, method: str) -> str:
    """Name a run for the reader. Under ``none`` a model keeps any scheme that it came with."""
    scheme = where(runs, model=model, method=method)[0].get("scheme")
    return f"own {scheme['method']}" if scheme and method == "none" else method
