"""The table and the picture of ``reach.py``."""

import statistics

from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.lengths import format_length
from hf_posenc.runs import plots

COSTS = {"prefill": "Prefill", "decoding": "Decoding", "cache": "KV cache"}
COLOURS = {"none": "0.5", "yarn": "C1", "auto": "C0"}


def by_length(results: dict) -> dict[int, dict]:
    return dict(sorted((int(length), found) for length, found in results["lengths"].items()))


def recall(answers: list[dict]) -> str:
    loss = statistics.mean(answer["loss"] for answer in answers)
    return f"{sum(answer['correct'] for answer in answers)}/{len(answers)} ({loss:.1f})"


def table(results: dict) -> str:
    kinds = [(a, b) for a in ("unlike", "look-alike") for b in ("text", "passkey")]
    lines = [["", "", "Perplexity", *(f"{a} in {b}" for a, b in kinds), *COSTS.values(), "Patch"]]
    lines.append(["---"] * len(lines[0]))
    for length, methods in by_length(results).items():
        for name, found in methods.items():
            answers = (where(found["answers"], facts=a, filler=b) for a, b in kinds)
            stock = methods.get("none")
            lines.append(
                [
                    *(format_length(length), name),
                    f"{statistics.geometric_mean(found['passages']):.3f}x",
                    *(recall(own) if own else "" for own in answers),
                    *(f"{found[key] / stock[key]:.2f}x" if stock else "" for key in COSTS),
                    f"{found['patch']:.0f} s",
                ]
            )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def picture(results: dict) -> bytes:
    lengths = by_length(results)
    inside = lengths[results["window"]]["none"]
    with plots.drawing(1, 4, (2.4, 2.3)) as (figure, grid):
        text, facts, prefill, cache = grid[0]
        for name, colour in COLOURS.items():
            rows = {results["window"]: inside} | {
                n: x[name] for n, x in lengths.items() if name in x
            }
            answers = [where(row["answers"], filler="text") for row in rows.values()]
            series = {
                text: [statistics.geometric_mean(row["passages"]) for row in rows.values()],
                facts: [statistics.mean(x["correct"] for x in own) for own in answers],
                prefill: [row["prefill"] for row in rows.values()],
                cache: [row["cache"] / 2**20 for row in rows.values()],
            }
            for axes, values in series.items():
                label = {"none": "no patch"}.get(name, name) if axes is text else None
                line = "--" if name == "yarn" else "-"
                axes.plot(list(rows), values, line, marker="o", ms=4, color=colour, label=label)
        for axes in grid[0]:
            plots.length_axis(axes, list(lengths))
        plots.plain_log_axis(text)
        text.set_title("Perplexity, against the window's")
        facts.set(title="Facts found in text", ylim=(-0.04, 1))
        facts.yaxis.set_major_formatter("{x:.0%}")
        prefill.set_title("Prefill, seconds")
        cache.set_title("KV cache, MiB")
        figure.legend(loc="outside lower center", ncols=3)
        figure.suptitle(f"{results['model']}, with a window of {format_length(results['window'])}")
        return plots.png(figure)
