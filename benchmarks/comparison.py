"""Every way to take SmolLM-135M to 8k, side by side.

    python benchmarks/comparison.py --train BOOKS --eval OTHER_BOOKS

It searches, trains, evaluates and times. The same command resumes, and skips what is done.
"""

import argparse
from pathlib import Path
from typing import Any

import comparison_views as views
import speed
import torch

import hf_posenc
from hf_posenc import checks
from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.runs.devices import Placement
from hf_posenc.runs.folder import write_json

MODEL, WINDOW, TARGET = "HuggingFaceTB/SmolLM-135M", 2048, 8192
STOCK = "stock dynamic"
TRAINED = {f"trained {name}": f"smollm-135m-{name}-8k-cpu" for name in ("yarn", "longrope")}
DYNAMIC = {"rope_type": "dynamic", "factor": TARGET / WINDOW, "rope_theta": 10000.0}
STATIC = ["linear", "ntk", "ntk-by-parts", "llama3", "yarn", "longrope", *TRAINED]
OTHERS = ["dynamic-ntk", "dynamic-yarn", "dynamic-longrope", "auto", "rerope", "dca"]
ROWS = ["none", STOCK, *STATIC, *OTHERS]
TASKS: dict[str, dict[str, Any]] = {
    "perplexity": {"lengths": [WINDOW, TARGET], "trials": 6},
    "passkey": {"lengths": [WINDOW, TARGET], "depths": [0, 0.25, 0.5, 0.75, 1], "trials": 2},
    # The one reasoning task on which this model is clearly above chance, even without filler.
    "negation": {"lengths": [512, 2 * WINDOW], "depths": 0.5, "trials": 6},
}
# To keep the whole to a few hours, the rows that the manual does not recommend get fewer prompts.
IN_FULL = ["none", "auto", "yarn", "longrope", *TRAINED]
FEWER = {"passkey": {"trials": 1}, "negation": {"trials": 2}}
UNREADABLE = 100
"""A row with a higher perplexity at the target has failed, and is asked no questions."""


def factors(args: argparse.Namespace) -> str:
    if not (path := args.out / "factors.json").exists():
        hf_posenc.search(MODEL, max_length=TARGET, text=args.train, out=path)
    return str(path)


def patched(model: Any, row: str, args: argparse.Namespace) -> Any:
    if row.endswith("longrope"):
        return hf_posenc.patch(model, row, factors=factors(args))
    return hf_posenc.patch(model, row, max_length=TARGET)


def subject(row: str, placement: Placement, args: argparse.Namespace) -> Any:
    if row == STOCK:
        return placement.load(MODEL, rope_parameters=DYNAMIC)
    if row not in TRAINED:
        return patched(placement.load(MODEL), row, args)
    if not ((out := args.out / TRAINED[row]) / "training.json").exists():
        # Each trained row starts from the scheme of the untrained row of its name.
        start = {"options": {"factors": factors(args)} if row.endswith("longrope") else {}}
        hf_posenc.train(TRAINED[row], {"eval": None} | start, text=args.train, out=out)
    return placement.load(out)


def quality(row: str, placement: Placement, args: argparse.Namespace) -> dict[str, Any]:
    """Return a row's scheme, its scores, and its loss on each passage."""
    runs, model = {}, None
    for task, options in TASKS.items():
        if not (path := args.out / row / task / "results.json").exists():
            model = model or subject(row, placement, args)
            method = hf_posenc.describe(model) or "none"
            fewer = {} if row in IN_FULL else FEWER.get(task, {})
            hf_posenc.evaluate(
                {row: model},
                methods=method,
                tasks=task,
                text=args.eval,
                out=path.parent,
                **(options | fewer),
            )
        runs[task] = checks.json_object(path)
        (long,) = where(runs["perplexity"]["cells"], length=TARGET)
        if long["score"] > UNREADABLE and row not in IN_FULL:
            break
    first = runs["perplexity"]
    cells = [cell for run in runs.values() for cell in run["cells"]]
    kept = ("task", "condition", "length", "count", "correct", "score", "low", "high")
    return {
        "versions": first["versions"],
        **{key: first["runs"][0][key] for key in ("dtype", "device", "scheme")},
        "losses": {
            str(length): [item["loss"] for item in where(first["items"], length=length)]
            for length in (WINDOW, TARGET)
        },
        "cells": [{key: cell[key] for key in kept if key in cell} for cell in cells],
    }


@torch.no_grad()
def costs(placement: Placement, args: argparse.Namespace) -> dict[str, Any]:
    """Time the rows. Static methods differ in their table alone, so ``yarn`` stands for all."""
    if not (path := args.out / "costs.json").exists():
        models = {row: subject(row, placement, args) for row in ["none", STOCK, "yarn", *OTHERS]}
        ids = torch.randint(models["none"].config.vocab_size, (1, TARGET), device=placement.device)
        found = {
            row: {"prefill": a, "decoding": b, "peak_mib": speed.peak_bytes(models[row], ids) >> 20}
            for row, (a, b) in speed.compare_time(models, ids, rounds=3).items()
        }
        write_json(path, found)
    found = checks.json_object(path)
    return {row: found["yarn" if row in STATIC else row] for row in ROWS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="long texts to search and train on")
    parser.add_argument("--eval", required=True, help="other long texts, to measure on")
    parser.add_argument("--only", nargs="+", choices=ROWS, help="evaluate these rows, and stop")
    parser.add_argument("--reuse", help="an earlier comparison.json, whose scores are kept")
    parser.add_argument("--dtype", help="of the scores and times; by default the fastest here")
    parser.add_argument("--out", type=Path, default=Path("results/comparison"))
    args = parser.parse_args()

    placement = Placement.choose(dtype=args.dtype)
    args.out.mkdir(parents=True, exist_ok=True)
    rows = checks.json_object(args.reuse)["rows"] if args.reuse else {}
    path = args.out / "comparison.json"
    found = {row: quality(row, placement, args) for row in args.only or ROWS if row not in rows}
    rows = (checks.json_object(path)["rows"] if path.exists() else {}) | rows | found
    if not args.only:
        rows = {row: rows[row] | cost for row, cost in costs(placement, args).items()}
        (args.out / "comparison.png").write_bytes(views.picture(rows))
        print(views.table(rows))
    write_json(path, {"format_version": 1, "tasks": TASKS, "fewer": FEWER, "rows": rows})


if __name__ == "__main__":
    main()
