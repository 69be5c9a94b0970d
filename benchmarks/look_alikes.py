"""How many look-alike facts a method finds, as a share of what the model can find at all.

    python benchmarks/look_alikes.py --text BOOKS --length 2k --methods auto:factor=2,auto:factor=16

Each document holds 20 facts of one wording. Each is asked for alone, after one shared prefill.

- If the length fits the model's true window, the patch is told that the window is ``--window``.
  The unpatched model reads the same prompts, and is the ceiling. All facts stand further from the
  question than the near keys reach.
- Past the true window, the ceiling is the unpatched model with the same facts inside its window,
  and the facts stand at even depths. ``--trained`` adds the result of a recipe, at both lengths.
"""

import argparse
import itertools
import random
import statistics

import reach
import torch

import hf_posenc
from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.item import made_up_words
from hf_posenc.forward.prefix_cache import PrefixCache
from hf_posenc.lengths import parse_length
from hf_posenc.patching.api import window_of
from hf_posenc.runs.devices import Placement
from hf_posenc.saving.tokenizer_files import load_tokenizer
from hf_posenc.schemes.specs import choose_methods, sized

FACTS = 20


def documents(filler: Filler, length: int, near: int, count: int, encode) -> list[tuple]:
    """Return the tokens of each document, and those of each of its questions and answers.

    The last ``near`` tokens of a document hold no fact.
    """
    found = []
    for number, end in enumerate(filler.endings(length, count, 0.5)):
        rng = random.Random(number)
        names, values = made_up_words(rng), rng.sample(range(10_000, 100_000), FACTS)
        facts = [reach.look_alike(next(names).title(), value) for value in values]
        far, _ = reach.document(filler, end - near, length - reach.ROOM - near, facts, encode)
        asked = [(encode(question), encode(f" {value}")) for _, _, question, value in facts]
        found.append((far + filler.ids[end - near : end].tolist(), asked))
    return found


def dense_filler(length: int, count: int, tokenizer) -> Filler:
    """Return a filler of nothing but look-alikes, for documents of ``length`` tokens.

    Its ships' names are the made-up words backwards, so that no question fits them.
    """
    rng = random.Random(0)
    names = itertools.islice(made_up_words(rng), length * count // 10)
    facts = (reach.look_alike(name[::-1].title(), rng.randrange(10_000, 100_000)) for name in names)
    return Filler.of(["".join(statement for _, statement, _, _ in facts)], tokenizer)


def answers(model, ids: list[int], asked: list[tuple]) -> list[tuple[bool, float]]:
    """Return for each question whether greedy decoding writes its answer, and the answer's loss."""
    cache, found = PrefixCache(model), []
    list(cache.prefill(torch.tensor(ids), splits=()))
    for question, answer in asked:
        logits, wanted = (
            cache.peek(question + answer[:-1])[-len(answer) :].cpu(),
            torch.tensor(answer),
        )
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
        found.append((logits.argmax(-1).equal(wanted), float(loss)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fillers = parser.add_mutually_exclusive_group()
    fillers.add_argument("--text", help="by default, the usual filler of the passkey test")
    fillers.add_argument("--dense", action="store_true", help="fill with more look-alikes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--window", type=parse_length, default=1024)
    parser.add_argument("--length", type=parse_length, default=2048)
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--trained", help="the folder of a recipe's result")
    parser.add_argument("--documents", type=int, default=5)
    parser.add_argument("--dtype")
    args = parser.parse_args()

    placement = Placement.choose(dtype=args.dtype)
    model, tokenizer = placement.load(args.model), load_tokenizer(args.model)
    if args.dense:
        filler = dense_filler(args.length, args.documents, tokenizer)
    else:
        filler = reach.filler_of(args.text, tokenizer)

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    is_shrunken = args.length <= window_of(model)
    window = args.window if is_shrunken else window_of(model)
    near = window * 3 // 4 if is_shrunken else 0
    long = documents(filler, args.length, near, args.documents, encode)
    inside = long if is_shrunken else documents(filler, window, near, args.documents, encode)

    def report(label: str, reader, prompts: list[tuple], ceiling: int | None = None) -> int:
        found = [answer for ids, asked in prompts for answer in answers(reader, ids, asked)]
        hits, loss = sum(hit for hit, _ in found), statistics.mean(loss for _, loss in found)
        share = 1 if ceiling is None else hits / max(ceiling, 1)
        print(f"| {label} | {hits}/{len(found)} | {share:.2f} | {loss:.2f} |")
        print(f"<!-- {hf_posenc.describe(reader)} -->", flush=True)
        return hits

    print("| Method | Found | Of the ceiling | Loss of an answer |\n|---|---|---|---|")
    ceiling = report("none", model, inside)
    if args.trained:
        trained = placement.load(args.trained)
        report("trained", trained, long, ceiling)
        report("trained, inside the window", trained, inside, ceiling)
    for label, scheme in choose_methods(args.methods).items():
        if scheme is not None:
            hf_posenc.patch(model, sized(scheme, args.length, window))
            report(label, model, long, ceiling)


if __name__ == "__main__":
    main()
