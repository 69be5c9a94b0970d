"""Time `evaluate` against a checkout of release 0.1.0, and compare their answers.

    OMP_NUM_THREADS=1 python benchmarks/evaluation_speed.py RELEASE tasks
    OMP_NUM_THREADS=1 python benchmarks/evaluation_speed.py RELEASE questions --dtype fp32

`tasks` runs all tasks at 512 tokens under `none` and `auto`. `questions` asks 20 questions on one
document of 8k. The release is given today's prompts. It shares nothing between methods or between
questions, so with --quick it runs one method, or four questions, and its time is multiplied.
Times are CPU seconds, and leave out the imports and the loading of the model.
"""

import argparse
import dataclasses
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

import hf_posenc

KEY = ("task", "condition", "length", "depth", "index")
QUESTIONS = 20
ENDINGS = ("ozik", "avup", "ijeb", "uxog")


def timed(name: str, dtype: str, keywords: dict) -> tuple[float, list[dict]]:
    model, evaluate = hf_posenc.load(name, dtype=dtype), hf_posenc.evaluate
    start = time.process_time()
    items = evaluate(model, **keywords)["items"]
    return time.process_time() - start, items


def run_release(job: dict) -> None:
    """Run in the release's own process, with its plan's prompts replaced by the given ones."""
    from hf_posenc.evaluation.plan import Plan

    build = Plan.__init__

    def with_given_prompts(plan, *args, **keywords):
        build(plan, *args, **keywords)
        for n, trial in enumerate(plan.in_order):
            ids = job["prompts"].get(repr([*trial.key.values()]), trial.prompt.ids.tolist())
            prompt = dataclasses.replace(trial.prompt, ids=torch.tensor(ids, dtype=torch.int32))
            plan.in_order[n] = dataclasses.replace(trial, prompt=prompt)
        plan.trials = sorted(plan.in_order, key=lambda trial: trial.prompt.ids.numpy().tobytes())

    Plan.__init__ = with_given_prompts
    print(json.dumps(timed(job["model"], job["dtype"], job["keywords"])))


def write_questions(path: Path, tokenizer, count: int) -> str:
    """Write questions on facts that are spread through 8k tokens of prose."""
    rng, prose = random.Random(0), tokenizer.encode(topics["specialnames"], verbose=False)
    ships = [(f"{a}{b}".title(), rng.randrange(10**4, 10**5)) for a in "bdkmr" for b in ENDINGS]
    parts = [tokenizer.decode(prose[n * 380 : (n + 1) * 380]) for n in range(QUESTIONS)]
    facts = [f"\nThe lucky number of the ship {ship} is {number}.\n" for ship, number in ships]
    context = "".join(part + fact for part, fact in zip(parts, facts, strict=True))
    rows = [
        {"context": context, "question": f"What is the lucky number of the ship {s}?", "answer": n}
        for s, n in rng.sample(ships, QUESTIONS)[:count]
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def main() -> None:
    from hf_posenc.evaluation.tasks.plan import Plan
    from hf_posenc.evaluation.tasks.settings import Settings
    from hf_posenc.runs.devices import Placement, dtype_name
    from hf_posenc.saving.folders import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the folder of the checkout")
    parser.add_argument("workload", choices=["tasks", "questions"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--dtype")
    parser.add_argument("--tasks", default="all")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    dtype = dtype_name(Placement.choose("cpu", args.dtype).dtype)
    tokenizer, asked = load_tokenizer(args.model), {"depths": "0.1,0.5,0.9", "trials": args.trials}

    with tempfile.TemporaryDirectory() as folder:
        if args.workload == "tasks":
            asked |= {"tasks": args.tasks, "lengths": 512}
            methods, part, scale = "none,auto", {"methods": "none"}, 2
        else:
            path = write_questions(Path(folder, "all.jsonl"), tokenizer, QUESTIONS)
            asked |= {"questions": path, "lengths": "8k"}
            part = {"questions": write_questions(Path(folder, "some.jsonl"), tokenizer, 4)}
            methods, scale = "self-extend", QUESTIONS // 4
        part, scale = (part, scale) if args.quick else ({}, 1)
        trials = Plan(Settings.check(**asked), tokenizer).trials
        job = {"model": args.model, "dtype": dtype, "keywords": asked | {"methods": methods} | part}
        job["prompts"] = {repr([*t.key.values()]): t.prompt.ids.tolist() for t in trials}
        ours, items = timed(args.model, dtype, asked | {"methods": methods})
        command, path = [sys.executable, __file__, "--as-release"], {"PYTHONPATH": args.release}
        printed = subprocess.check_output(
            command, input=json.dumps(job), env=os.environ | path, text=True
        )
    theirs, earlier = json.loads(printed)

    print(f"{dtype}: {ours:.0f} s against {scale} x {theirs:.0f} s, {scale * theirs / ours:.1f}x")
    now = {tuple(item[name] for name in ("method", *KEY)): item for item in items}
    pairs = [(i, now[tuple(i[n] for n in ("method", *KEY))]) for i in earlier if "answer" in i]
    differing = [(a, b) for a, b in pairs if a["answer"] != b["answer"]]
    print(f"{len(pairs) - len(differing)} of {len(pairs)} answers are equal")
    for pair in differing:
        print(
            *(pair[0][name] for name in KEY), *(i.get("log_likelihoods", i["answer"]) for i in pair)
        )


if __name__ == "__main__":
    run_release(json.load(sys.stdin)) if sys.argv[1:] == ["--as-release"] else main()
