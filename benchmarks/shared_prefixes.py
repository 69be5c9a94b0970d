"""A passkey grid through `evaluate`, against one `generate` call for each prompt.

    python benchmarks/shared_prefixes.py

Both sides get the same prompts, and stop at the end of the answer's sentence. `evaluate` also
builds them, patches, and runs its two controls within its time; the plain loop does not. Times are
CPU seconds, so run it on a CPU with OMP_NUM_THREADS=1.
"""

import argparse
import time

import torch

import hf_posenc
from hf_posenc.evaluation.tasks.plan import Plan
from hf_posenc.evaluation.tasks.scoring import SENTENCE
from hf_posenc.evaluation.tasks.settings import Settings
from hf_posenc.evaluation.tasks.trial import FULL
from hf_posenc.runs.devices import Placement
from hf_posenc.saving.folders import load_tokenizer

DEPTHS = "0.1,0.3,0.5,0.7,0.9"


def plain_answer(model, tokenizer, trial) -> str:
    ids = trial.prompt.ids[None].to(model.device, torch.long)

    def ended(sequences, *_, **__):
        found = SENTENCE.match(tokenizer.decode(sequences[0, ids.shape[1] :]))
        return torch.tensor([found is not None], device=ids.device)

    written = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=trial.tokens,
        do_sample=False,
        stopping_criteria=[ended],
        pad_token_id=tokenizer.eos_token_id,
    )
    text = tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
    return (match[0] if (match := SENTENCE.match(text)) else text).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--method", default="self-extend")
    parser.add_argument("--dtype")
    parser.add_argument("--lengths", default="2k,4k")
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    grid = {"lengths": args.lengths, "depths": DEPTHS, "trials": args.trials}

    model, tokenizer = (
        Placement.choose(dtype=args.dtype).load(args.model),
        load_tokenizer(args.model),
    )
    start = time.process_time()
    results = hf_posenc.evaluate(model, tokenizer, methods=args.method, **grid)
    ours, shared = time.process_time() - start, results["items"]

    plan = Plan(Settings.check(**grid), tokenizer)
    hf_posenc.patch(model, args.method, max_length=results["runs"][0]["scheme"]["max_length"])
    start = time.process_time()
    plain = [plain_answer(model, tokenizer, t) for t in plan.trials if t.condition == FULL]
    theirs = time.process_time() - start
    answers = [item["answer"] for item in shared if item["condition"] == FULL]
    differing = [pair for pair in zip(answers, plain, strict=True) if pair[0] != pair[1]]
    print(
        f"{args.method}, {model.dtype}: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.2f}x"
    )
    print(f"{len(plain) - len(differing)} of {len(plain)} answers are equal", *differing, sep="\n")


if __name__ == "__main__":
    main()
