"""Compare the candidates for `auto` on text that no reported figure uses.

    python benchmarks/auto_rule.py --text BOOKS --length 8k

Each passage hides one number. A single pass gives the perplexity of its last 1024 tokens, and
then the loss on the number's digits when it is asked for. With --passkeys in place of --text,
each candidate answers passkey prompts, under the task's own question and under an ambiguous one.
"""

import argparse
import math
import random
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer

import hf_posenc
from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.prompts import Prompter
from hf_posenc.evaluation.tasks.retrieval import Passkey
from hf_posenc.forward.prefix_cache import PrefixCache
from hf_posenc.lengths import parse_length
from hf_posenc.runs.devices import Placement

SCORED = 1024
QUESTIONS = ("Which number is the pass key?", "What is the pass key?")


def candidates(window: int, length: int) -> dict[str, tuple[str, dict]]:
    """Self-Extend is named by its neighbours and its largest distance, as shares of the window."""

    def self_extend(near: float, reach: float, **options: bool) -> tuple[str, dict]:
        neighbors = int(near * window)
        group = math.ceil((length - neighbors) / (reach * window - neighbors))
        return "self-extend", {"neighbors": neighbors, "group_size": group, **options}

    return {
        "se-1/2-3/4": self_extend(1 / 2, 3 / 4),
        "se-1/2-3/4-log-n": self_extend(1 / 2, 3 / 4, log_n=True),
        "se-1/4-1/2": self_extend(1 / 4, 1 / 2),
        "se-3/4-7/8": self_extend(3 / 4, 7 / 8),
        "se-1/2-15/16": self_extend(1 / 2, 15 / 16),
        "se-5/8-3/4-log-n": self_extend(5 / 8, 3 / 4, log_n=True),
        "se-3/4-7/8-log-n": self_extend(3 / 4, 7 / 8, log_n=True),
        "rerope": ("rerope", {}),
        "dca": ("dca", {}),
    }


def passages(folder: Path, tokenizer, length: int, count: int) -> list[tuple[list[int], list[int]]]:
    """Return passages that end in the question, each with the tokens of its answer."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    books = [encode(path.read_text("utf-8-sig")) for path in sorted(folder.glob("*.txt"))]
    rng, found = random.Random(0), []
    for index in range(count):
        book, number = books[index % len(books)], rng.randrange(10_000, 100_000)
        start = rng.randrange(len(book) - length)
        ids = book[start : start + length]
        fact = encode(f"\nThe code of the safe is {number}. Note it well.\n")
        at = int((index + 0.5) / count * length * 0.7)
        ids[at : at + len(fact)] = fact
        found.append((ids, encode(f" {number}")))
    return found


@torch.inference_mode()
def losses(model, ids: list[int], question: list[int], answer: list[int]) -> tuple[float, float]:
    tokens = torch.tensor([ids + question + answer])
    kept = SCORED + len(question) + len(answer)
    logits = model(tokens[:, :-1], logits_to_keep=kept, use_cache=False).logits[0].float()
    loss = torch.nn.functional.cross_entropy(logits, tokens[0, -kept:], reduction="none")
    return float(loss[:SCORED].mean()), float(loss[-len(answer) :].sum())


def keys_found(model, tokenizer, length: int, depths: list[float]) -> list[int]:
    """Count, for each question, the keys whose every token is the likeliest."""
    prompter, cache, rng = Prompter(tokenizer, chat=False), PrefixCache(model), random.Random(0)
    noise, found = (Filler.repeating(Passkey.noise, tokenizer), 0.0), [0] * len(QUESTIONS)
    for depth in sorted(depths, reverse=True):
        (item,) = Passkey().items(rng)
        key = prompter.encode(f" {item.answers[0]}")
        context = prompter.build(replace(item, question="", prefix=""), [depth], noise, length, 32)
        for index, question in enumerate(QUESTIONS):
            asked = prompter.encode(f"\n{question} {item.prefix}") + key[:-1]
            ids = torch.cat((context.ids, torch.tensor(asked, dtype=torch.int32)))
            found[index] += torch.cat(list(cache.prefill(ids, len(key)))).argmax(1).tolist() == key
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    measure = parser.add_mutually_exclusive_group(required=True)
    measure.add_argument("--text", type=Path, help="a folder of .txt books")
    measure.add_argument("--passkeys", type=float, nargs="+", metavar="DEPTH")
    parser.add_argument("--length", type=parse_length, default=8192)
    parser.add_argument("--passages", type=int, default=6)
    parser.add_argument("--only", nargs="*", help="names of candidates")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Placement.choose("cpu").load(args.model)
    window, room = model.config.max_position_embeddings, 32
    if args.text:
        question = tokenizer.encode("\nThe code of the safe is", add_special_tokens=False)
        texts = passages(args.text, tokenizer, args.length - room, args.passages)
        native = [losses(model, ids[room - window :], question, key)[0] for ids, key in texts]
        print("candidate, perplexity over native, loss on each number in nats")
    else:
        print("candidate, keys found under:", *QUESTIONS)
    for name, (method, options) in candidates(window, args.length).items():
        if args.only and name not in args.only:
            continue
        hf_posenc.patch(model, method, max_length=args.length, **options)
        if args.text:
            text, keys = zip(*(losses(model, i, question, k) for i, k in texts), strict=True)
            ratio = math.exp((sum(text) - sum(native)) / len(texts))
            print(f"{name:20} {ratio:.3f} ", *(f"{key:5.2f}" for key in keys), flush=True)
        else:
            found = keys_found(model, tokenizer, args.length, args.passkeys)
            print(f"{name:20}", *found, "of", len(args.passkeys), flush=True)


if __name__ == "__main__":
    main()
