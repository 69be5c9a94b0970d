"""Train one tiny model from scratch with each encoding, and measure it past its length.

    python benchmarks/encoding_study.py

Runs go to one process for each core. The same command resumes, and prints the tables again.
"""

import argparse
import itertools
import multiprocessing
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import study_data as data
import study_model as tiny
import torch
import transformers

from hf_posenc.runs import plots
from hf_posenc.runs.folder import RunFolder, write_json
from hf_posenc.schemes.registry import scheme_classes

Run = dict[str, Any]
ENCODINGS = [*tiny.ROPE, *(n for n, kind in scheme_classes().items() if kind.replaces_rope)]
MEASURES = {
    "loss": ["loss"],
    **{g: [n for n, t in data.TASKS.items() if t.group == g] for g in ("retrieval", "reasoning")},
}
CONDITIONS = [*(f"{n}x" for n in tiny.MULTIPLES), "log_n"]


def over_seeds(runs: list[Run], name: str, condition: str, keys: Sequence[str]) -> list[float]:
    """Return the mean of some scores for each seed. Accuracies are in percent."""
    own = [run["scores"][condition] for run in runs if run["encoding"] == name]
    return [statistics.mean(s[k] * (1 if k == "loss" else 100) for k in keys) for s in own]


def cell(runs: list[Run], name: str, condition: str, keys: Sequence[str]) -> str:
    values, digits = over_seeds(runs, name, condition, keys), 2 * ("loss" in keys)
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def table(title: str, headings: Sequence[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(runs: list[Run], names: list[str]) -> str:
    found = [
        table(
            title,
            ["", *CONDITIONS],
            [[n, *(cell(runs, n, c, keys) for c in CONDITIONS)] for n in names],
        )
        for title, keys in MEASURES.items()
    ]
    for condition in ("1x", *tiny.PLACES):
        rows = [[n, *(cell(runs, n, condition, [task]) for task in data.TASKS)] for n in names]
        found.append(table(f"each task, {condition}", ["", *data.TASKS], rows))
    return "\n".join(found)


def picture(runs: list[Run], names: list[str]) -> bytes:
    with plots.drawing(1, len(MEASURES), (4.2, 0.27 * len(names) + 0.6)) as (figure, grid):
        for axes, (title, keys) in zip(grid[0], MEASURES.items(), strict=True):
            means = [
                [statistics.mean(over_seeds(runs, n, c, keys)) for c in CONDITIONS] for n in names
            ]
            low, high = {"loss": (1.8, 4), "retrieval": (20, 100), "reasoning": (50, 100)}[title]
            colours = "Blues_r" if title == "loss" else "Blues"
            axes.imshow(means, colours, aspect="auto", alpha=0.55, vmin=low, vmax=high)
            for (y, name), (x, condition) in itertools.product(
                *map(enumerate, (names, CONDITIONS))
            ):
                axes.text(x, y, cell(runs, name, condition, keys), ha="center", va="center", size=8)
            axes.set_xticks(range(len(CONDITIONS)), [*CONDITIONS[:-1], f"{CONDITIONS[-2]}, log_n"])
            axes.set_yticks(range(len(names)), names if title == "loss" else [""] * len(names))
            axes.set_title("loss, nats a character" if title == "loss" else f"{title}, % right")
        return plots.png(figure)


def _run(job: tuple[str, int, int, int]) -> Run:
    return tiny.run(*job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encodings", nargs="+", choices=ENCODINGS, default=ENCODINGS)
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=3)
    parser.add_argument("--steps", type=int, default=tiny.STEPS)
    parser.add_argument("--items", type=int, default=tiny.ITEMS, help="for each task and length")
    parser.add_argument("--out", type=Path, default=Path("results/encoding-study"))
    args = parser.parse_args()

    folder = RunFolder(args.out)
    folder.check()
    settings = {"steps": args.steps, "items": args.items, "length": data.LENGTH}
    settings |= {"torch": str(torch.__version__), "transformers": transformers.__version__}
    wanted = [(name, seed) for seed in range(args.seeds) for name in args.encodings]
    with folder.claimed(), multiprocessing.get_context("spawn").Pool() as pool:
        folder.pin(settings)
        done = {(run["encoding"], run["seed"]): run for run in folder.entries()}
        jobs = [(*pair, args.steps, args.items) for pair in wanted if pair not in done]
        for run in pool.imap_unordered(_run, jobs):
            folder.append(0, done.setdefault((run["encoding"], run["seed"]), run))
            print(
                f"{len(done)} of {len(wanted)}: {run['encoding']}, seed {run['seed']}", flush=True
            )
    runs = [done[pair] for pair in wanted]
    write_json(args.out / "study.json", {"format_version": 1, "settings": settings, "runs": runs})
    (args.out / "study.png").write_bytes(picture(runs, args.encodings))
    print(tables(runs, args.encodings))


if __name__ == "__main__":
    main()
