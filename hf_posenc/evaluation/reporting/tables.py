"""Results as rows of text, which the terminal and the report share, and as CSV."""

import csv
import io
from dataclasses import dataclass
from typing import Any

from hf_posenc.evaluation.reporting.statistics import Record, grouped, method_label, where
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS
from hf_posenc.evaluation.tasks.plan import FULL, IN_WINDOW, NO_FILLER, NO_PREMISES, SHORT
from hf_posenc.lengths import format_length

_CSV_COLUMNS = (
    *("model", "method", "task", "condition", "length", "score", "low", "high", "chance", "f1"),
    *("correct", "count", "cut_off", "out_of_memory"),
)


@dataclass(frozen=True)
class Table:
    """A cell's second line, if any, is its fine print."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def _shown(cells: list[Record]) -> str:
    if not cells:
        return "-"
    (cell,) = cells
    if cell["score"] is None:
        return "out of\nmemory"
    if cell["group"] == PERPLEXITY:
        lines = [f"{cell['score']:.2f}" if cell["score"] < 1e6 else f"{cell['score']:.1e}"]
    else:
        lines = [
            f"{cell['correct']}/{cell['count']}",
            f"{100 * cell['low']:.0f}-{cell['high']:.0%}",
        ]
    lines += [f"F1 {cell['f1']:.2f}"] if "f1" in cell else []
    lines += [f"{cell['cut_off']} cut off"] if cell.get("cut_off") else []
    lines += [f"{cell['out_of_memory']} out of memory"] if cell["out_of_memory"] else []
    return "\n".join(lines)


def _effective(found: list[Record]) -> str:
    if not found:
        return "tells\nnothing"
    length, sure = found[0]["length"], found[0]["sure"]
    return format_length(length) + ("" if sure else "\nunsure") if length else "none"


def task_table(results: Record, model: str, task: str) -> Table:
    """One row for each method: its controls, its score at each length, and how far it holds."""
    cells, lengths = where(results["cells"], model=model, task=task), results["settings"]["lengths"]
    group, chance = cells[0]["group"], max(cell.get("chance", 0) for cell in cells)
    controls = [c for c in (NO_FILLER, NO_PREMISES, IN_WINDOW) if where(cells, condition=c)]
    headings = ["method", *map(format_length, lengths), *(c.replace("-", " ") for c in controls)]
    rows = []
    for (method,), own in grouped(cells, "method").items():
        label = method_label(results["runs"], model, method)
        rows.append([label, *(_shown(where(own, condition=FULL, length=n)) for n in lengths)])
        rows[-1] += [_shown(where(own, condition=control)) for control in controls]
        if group != QUESTIONS:
            found = where(results["effective_lengths"], model=model, method=method, task=task)
            rows[-1].append(_effective(found))
    if group == PERPLEXITY:
        detail = (
            f"the same last {where(results['items'], task=task)[0].get('scored_tokens', '')} tokens"
        )
    else:
        detail = "exact match" if group == QUESTIONS else f"chance {chance:.0%}"
    headings += ["holds to"] * (group != QUESTIONS)
    return Table(f"{task} on {model} ({detail})", headings, rows)


def model_tasks(results: Record) -> list[tuple[Any, ...]]:
    """Return each pair of a model and a task."""
    return list(grouped((c for c in results["cells"] if c["condition"] != SHORT), "model", "task"))


def short_prompt_tables(results: Record) -> list[Table]:
    """What each method does to prompts that need no extension."""
    return [
        Table(
            f"Short prompts on {model}, against none",
            ["method", "perplexity", "accuracy without filler"],
            [
                [
                    row["method"],
                    f"{row['perplexity_ratio'] - 1:+.1%}",
                    "-"
                    if (change := row["accuracy_change"]) is None
                    else f"{100 * change:+.0f} points",
                ]
                for row in rows
            ],
        )
        for (model,), rows in grouped(results["short_prompts"], "model").items()
    ]


def as_csv(results: Record) -> str:
    """One row for each cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow((*_CSV_COLUMNS, "format_version"))
    for cell in results["cells"]:
        values = [cell.get(column) for column in _CSV_COLUMNS]
        safe = [
            f"'{v}" if isinstance(v, str) and v.lstrip().startswith(tuple("=+-@")) else v
            for v in values
        ]
        writer.writerow((*safe, results["format_version"]))
    return buffer.getvalue()
