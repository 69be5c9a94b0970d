"""The table and the picture of the comparison."""

from typing import Any

from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.runs import plots

Rows = dict[str, dict[str, Any]]
Cell = dict[str, Any]
SHORT, LONG = 0, -1
HEADINGS = [
    "",
    *("Perplexity, 2k", "8k", "Passkey, 2k", "8k", "Negation, no filler", "4k"),
    *("Prefill", "Decoding", "Peak MiB"),
]


def cell(row: dict[str, Any], task: str, which: int, condition: str = "full") -> Cell | None:
    found = where(row["cells"], task=task, condition=condition)
    return found[which] if found else None


def perplexity(rows: Rows, name: str, which: int) -> float:
    """Against the unpatched model in its own window."""
    native = cell(rows["none"], "perplexity", SHORT)["score"]
    return cell(rows[name], "perplexity", which)["score"] / native


def share(found: Cell | None) -> str:
    if found is None:
        return "not asked"
    return f"{found['correct']}/{found['count']} ({100 * found['low']:.0f}-{found['high']:.0%})"


def table(rows: Rows) -> str:
    lines = [HEADINGS, ["---"] * len(HEADINGS)]
    for name, row in rows.items():
        scores = (cell(row, "perplexity", which)["score"] for which in (SHORT, LONG))
        lines.append(
            [
                name,
                *(f"{score:.{2 if score < 100 else 0}f}" for score in scores),
                *(share(cell(row, "passkey", which)) for which in (SHORT, LONG)),
                share(cell(row, "negation", SHORT, "no-filler")),
                share(cell(row, "negation", LONG)),
                *(f"{row[key]:.2f}x" for key in ("prefill", "decoding")),
                str(row["peak_mib"]),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def picture(rows: Rows) -> bytes:
    names, limit = sorted(rows, key=lambda name: perplexity(rows, name, LONG)), 1.6
    lengths = ((SHORT, -0.2, "0.7"), (LONG, 0.2, "C0"))
    with plots.drawing(1, 3, (3.0, 0.3 * len(names))) as (figure, grid):
        text, keys, time = grid[0]
        for y, name in enumerate(names):
            for which, offset, colour in lengths:
                ratio = perplexity(rows, name, which)
                label = None if y else {SHORT: "at 2k", LONG: "at 8k"}[which]
                text.barh(y + offset, min(ratio, limit) - 1, 0.4, 1, color=colour, label=label)
                text.text(
                    max(min(ratio, limit), 1), y + offset, f" {ratio:.2f}", va="center", size=7
                )
            for which, offset, colour in lengths:
                if (found := cell(rows[name], "passkey", which)) is None:
                    keys.text(0.5, y, "not asked", ha="center", va="center", size=7, color="0.4")
                    break
                keys.plot(
                    [found["low"], found["high"]], [y + offset] * 2, color=colour, linewidth=1
                )
                keys.plot(found["score"], y + offset, "o", color=colour, markersize=4)
            for key, offset, colour in (("prefill", -0.2, "C2"), ("decoding", 0.2, "C1")):
                time.barh(y + offset, rows[name][key], 0.4, color=colour, label=None if y else key)
        for axes in grid[0]:
            axes.set_yticks(range(len(names)), names if axes is text else [""] * len(names))
            axes.set_ylim(len(names) - 0.4, -0.6)
        text.set(title="Perplexity against native at 2k", xlim=(0.98, limit + 0.12))
        text.set_xlabel(f"lower is better; bars are cut at {limit}")
        keys.set_title("Passkeys found, with 95% intervals")
        keys.xaxis.set_major_formatter("{x:.0%}")
        time.set_title("Time at 8k against no patch")
        time.axvline(1, color="black", linewidth=0.8)
        figure.legend(loc="outside lower center", ncols=4)
        figure.suptitle("SmolLM-135M at four times its window")
        return plots.png(figure)
