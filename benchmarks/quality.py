"""How well `auto` reads past the window, against the same model at its own window.

    python benchmarks/quality.py --text BOOKS --model HuggingFaceTB/SmolLM-135M --length 8k

Inside the window `auto` is the unpatched model, so one run gives both sides. It resumes if killed.
"""

import argparse
from pathlib import Path

from transformers import AutoConfig

import hf_posenc
from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.lengths import parse_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="a folder of long texts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--length", type=parse_length, default=8192)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--trials", type=int, default=4, help="passkeys at each of five depths")
    args = parser.parse_args()

    window = AutoConfig.from_pretrained(args.model).max_position_embeddings
    folder = Path("results", f"quality-{Path(args.model).name}-{args.method}-{args.length}")
    for task, trials in (("perplexity", args.passages), ("passkey", args.trials)):
        results = hf_posenc.evaluate(
            args.model,
            methods=args.method,
            tasks=task,
            lengths=[window, args.length],
            depths=[0, 0.25, 0.5, 0.75, 1],
            trials=trials,
            text=args.text,
            out=folder / task,
        )
        native, long = (
            where(results["cells"], condition="full", length=n)[0] for n in (window, args.length)
        )
        if task == "perplexity":
            ratio = long["score"] / native["score"]
            print(f"perplexity {long['score']:.2f} against {native['score']:.2f}: {ratio:.3f}x")
        else:
            print(f"passkey {long['correct']} against {native['correct']}, of {long['count']}")


if __name__ == "__main__":
    main()
