"""Every way to take SmolLM-135M to 8k, side by side.

    python benchmarks/comparison.py --train BOOKS --eval OTHER_BOOKS --only auto yarn

Scores are kept in `benchmarks/results/comparison.json`. It runs the rows that the file lacks, or
again those that `--only` names. The same command resumes, and skips what is done.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import hf_posenc
from hf_posenc import checks
from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.runs.devices import Placement
from hf_posenc.runs.folder import write_json

MODEL, WINDOW, TARGET = "HuggingFaceTB/SmolLM-135M", 2048, 8192
RESULTS = Path(__file__).parent / "results"
STOCK, HEADROOM = "stock dynamic", "longrope with headroom"
FACTORS = dict.fromkeys(("longrope", "dynamic-longrope"), RESULTS / "smollm-135m-8k-factors.json")
FACTORS[HEADROOM] = RESULTS / "smollm-135m-8k-headroom-factors.json"
TRAINED = {f"trained {name}": f"smollm-135m-{name}-8k-cpu" for name in ("yarn", "longrope")}
DYNAMIC = {"rope_type": "dynamic", "factor": TARGET / WINDOW, "rope_theta": 10000.0}
ROWS = ["none", STOCK, "linear", "ntk", "ntk-by-parts", "llama3", "yarn", "longrope", HEADROOM]
ROWS += [*TRAINED, "dynamic-ntk", "dynamic-yarn", "dynamic-longrope", "self-extend", "rerope"]
ROWS += ["dca", "auto"]
PASSKEY = "passkey:wording=usual"
TASKS: dict[str, dict[str, Any]] = {
    "perplexity": {"lengths": [WINDOW, TARGET], "trials": 6},
    PASSKEY: {"lengths": TARGET, "depths": [0, 0.2, 0.4, 0.6, 0.8, 1], "trials": 5},
}
ASKED = [HEADROOM, "trained longrope"]
"""The rows that get passkeys. ``reach.py`` asks its questions of ``auto`` and ``yarn``."""


def model_of(row: str, placement: Placement, args: argparse.Namespace) -> Any:
    if row == STOCK:
        return placement.load(MODEL, rope_parameters=DYNAMIC)
    if row in FACTORS:
        return hf_posenc.patch(placement.load(MODEL), row.split()[0], factors=FACTORS[row])
    if row not in TRAINED:
        target = {} if row == "none" else {"max_length": TARGET}
        return hf_posenc.patch(placement.load(MODEL), row, **target)
    if not ((out := args.out / TRAINED[row]) / "training.json").exists():
        start = {"options": {"factors": str(FACTORS[HEADROOM])}} if "longrope" in row else {}
        hf_posenc.train(TRAINED[row], {"eval": None} | start, text=args.train, out=out)
    shutil.rmtree(exported := args.out / f"{TRAINED[row]}-export", ignore_errors=True)
    hf_posenc.export(hf_posenc.load(out), exported)
    return placement.load(exported)


def scores(row: str, placement: Placement, args: argparse.Namespace) -> dict[str, Any]:
    """Return a row's scheme, its scores, and its loss on each passage."""
    runs, model = [], None
    for task, options in list(TASKS.items())[: 1 + (row in ASKED)]:
        if not (path := args.out / row / task.split(":")[0] / "results.json").exists():
            model = model or model_of(row, placement, args)
            given = {"methods": hf_posenc.describe(model) or "none", "text": args.eval}
            hf_posenc.evaluate({row: model}, tasks=task, out=path.parent, **given, **options)
        runs.append(checks.json_object(path))
    kept = ("task", "length", "depth", "count", "correct", "score", "low", "high")
    cells = [cell for run in runs for cell in where(run["cells"], condition="full")]
    return {
        "versions": runs[0]["versions"],
        **{key: runs[0]["runs"][0][key] for key in ("dtype", "device", "scheme")},
        "losses": {
            str(length): [item["loss"] for item in where(runs[0]["items"], length=length)]
            for length in (WINDOW, TARGET)
        },
        "cells": [{key: cell[key] for key in kept if key in cell} for cell in cells],
    }


def table(rows: dict[str, Any]) -> str:
    def perplexities(row: str) -> list[float]:
        return [cell["score"] for cell in where(rows[row]["cells"], task="perplexity")]

    native = perplexities("none")[0]
    lines = [["", "Perplexity, 2k", "8k", "Passkeys at 8k"], ["---"] * 4]
    for row in (row for row in ROWS if row in rows):
        keys = "".join(
            f"{x['correct']}/{x['count']} ({100 * x['low']:.0f}-{x['high']:.0%})"
            for x in where(rows[row]["cells"], task=PASSKEY)
        )
        ratios = (score / native for score in perplexities(row))
        lines.append([row, *(f"{x:.{3 if x < 2 else 1}f}x" for x in ratios), keys])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="long texts to train on")
    parser.add_argument("--eval", required=True, help="other long texts, to measure on")
    parser.add_argument("--only", nargs="+", choices=ROWS)
    parser.add_argument("--dtype", help="by default the fastest here")
    parser.add_argument("--out", type=Path, default=Path("results/comparison"))
    args = parser.parse_args()

    placement, path = Placement.choose(dtype=args.dtype), RESULTS / "comparison.json"
    rows = checks.json_object(path)["rows"]
    for row in args.only or [row for row in ROWS if row not in rows]:
        rows[row] = scores(row, placement, args)
        write_json(path, {"format_version": 1, "tasks": TASKS, "rows": rows})
    print(table(rows))


if __name__ == "__main__":
    main()
