"""How far a method reads and at what cost, against the same model inside its window.

    python benchmarks/reach.py --text BOOKS --methods auto,none,yarn --lengths 8k,16k,32k

A document holds ten look-alike facts and ten unlike ones, at even depths. Each is asked for alone,
after one shared prefill. The first method reads all documents, and the others the first one. The
same command resumes, and other lengths are added to the same file.
"""

import argparse
import copy
import math
import random
import statistics
from pathlib import Path

import reach_views
import speed
import torch
from torch.nn import functional

import hf_posenc
from hf_posenc import checks
from hf_posenc.data import text
from hf_posenc.evaluation.tasks.filler import Filler
from hf_posenc.evaluation.tasks.item import made_up_words
from hf_posenc.evaluation.tasks.retrieval import Passkey
from hf_posenc.forward.prefix_cache import cache_keyword
from hf_posenc.lengths import parse_lengths
from hf_posenc.patching.api import window_of
from hf_posenc.runs.devices import Placement, dtype_name
from hf_posenc.runs.folder import write_json
from hf_posenc.saving.folders import load_tokenizer
from hf_posenc.schemes.registry import to_dict

SCORED, ROOM, STEPS, LONGEST = 1024, 64, 24, 65536
UNLIKE = ["pass key", "winning ticket", "postal code", "weight of the cargo", "price of the farm"]
UNLIKE += ["height of the mountain", "size of the army", "order number", "final score"]
UNLIKE += ["depth of the sea"]


def look_alike(ship: str, number: int) -> tuple[str, str, str, int]:
    """Return the kind, the statement, the question and the answer of a look-alike fact."""
    subject = f"lucky number of the ship {ship}"
    question = f"\n\nWhat is the {subject}? The {subject} is"
    return "look-alike", f" The {subject} is {number}.", question, number


def filler_of(folder: str | None, tokenizer) -> Filler:
    """Return the filler of the texts in a folder, or with none, that of the passkey test."""
    texts = list(text.documents(folder)) if folder else [f"{Passkey.usual_noise} " * 4000]
    return Filler.of(texts, tokenizer)


def facts_of(rng: random.Random) -> list[tuple[str, str, str, int]]:
    """Return the kind, the statement, the question and the answer of each fact, by depth."""
    found, words = [], made_up_words(rng)
    for thing in rng.sample(UNLIKE, len(UNLIKE)):
        ship, (key, number) = next(words).title(), rng.sample(range(10_000, 100_000), 2)
        stated = f" The {thing} is {key}. Remember it. {key} is the {thing}."
        unlike = ("unlike", stated, f"\n\nWhich number is the {thing}? The {thing} is", key)
        found += rng.sample([unlike, look_alike(ship, number)], 2)
    return found


def document(filler: Filler, end: int, length: int, facts: list, encode) -> tuple[list, list]:
    """Return ``length`` tokens with the facts between sentences, and which are the filler's."""
    stated = [encode(statement) for _, statement, _, _ in facts]
    start = at = end - length + sum(map(len, stated))
    breaks, ids, own = (filler.breaks == 2).nonzero()[:, 0], [], []
    for n, fact in enumerate(stated):
        wanted = start + (end - start) * (n + 0.5) / len(stated)
        stop = min(max(int(breaks[(breaks - wanted).abs().argmin()]), at), end)
        ids += filler.ids[at:stop].tolist() + fact
        own += [True] * (stop - at) + [False] * len(fact)
        at = stop
    return ids + filler.ids[at:end].tolist(), own + [True] * (end - at)


class Reading:
    """One model that has read one document, as ``generate`` reads it."""

    def __init__(self, model, ids: list[int]) -> None:
        self.model, self.keyword = model, cache_keyword(model)
        scored = min(SCORED, len(ids) // 2)
        prompt = torch.tensor([ids[: -scored - 1]], device=model.device)
        started = speed.now()
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "pad_token_id": 0}
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        self.seconds, self.cache = speed.now() - started, output[self.keyword]
        logits = self.feed(ids[-scored - 1 :])[:-1]
        self.losses = functional.cross_entropy(
            logits, torch.tensor(ids[-scored:]), reduction="none"
        )

    def feed(self, ids: list[int]) -> torch.Tensor:
        tokens = torch.tensor([ids], device=self.model.device)
        return self.model(tokens, **{self.keyword: self.cache}).logits[0].float().cpu()

    def answer(self, question: list[int], answer: list[int]) -> dict:
        """Return the loss of an answer, and whether greedy decoding would write it."""
        logits, wanted = self.feed(question + answer[:-1])[-len(answer) :], torch.tensor(answer)
        self.cache.crop(1 - len(question + answer))
        loss = float(functional.cross_entropy(logits, wanted, reduction="sum"))
        return {"loss": round(loss, 3), "correct": logits.argmax(-1).equal(wanted)}

    def cache_bytes(self) -> int:
        return speed.cache_bytes(self.cache)


def costs(readings: dict[str, Reading]) -> dict[str, dict]:
    """Methods decode in turns, so that a slow moment of the machine hits them all."""
    steps = {name: [] for name in readings}
    for token in range(100, 100 + STEPS):
        for name, reading in readings.items():
            started = speed.now()
            reading.feed([token])
            steps[name].append(speed.now() - started)
    return {
        name: {"prefill": x.seconds, "decoding": statistics.median(steps[name])}
        | {"cache": x.cache_bytes()}
        for name, x in readings.items()
    }


def measure(models: dict, stock, fillers: dict, length: int, documents: int, encode) -> dict:
    found = {name: {"answers": [], "passages": []} for name in models}
    window = window_of(stock)
    for kind, filler in fillers.items():
        for number, end in enumerate(filler.endings(LONGEST, documents, 0.5)):
            facts = facts_of(random.Random(f"{kind} {number}"))
            ids, own = document(filler, end, length - ROOM, facts, encode)
            is_first = kind == "text" and not number
            names = list(models)[: None if is_first else 1]
            readings = {name: Reading(models[name], ids) for name in names}
            native = Reading(stock, ids[-window:]).losses if kind == "text" else None
            for name, reading in readings.items():
                found[name]["answers"] += [
                    {"filler": kind, "facts": alike, "depth": (n + 0.5) / len(facts)}
                    | reading.answer(encode(question), encode(f" {answer}"))
                    for n, (alike, _, question, answer) in enumerate(facts)
                ]
                if native is not None:
                    count = min(len(native), len(reading.losses))
                    excess = (reading.losses[-count:] - native[-count:])[own[-count:]]
                    found[name]["passages"].append(math.exp(excess.mean()))
            for name, cost in costs(readings).items() if is_first else ():
                found[name] |= cost
            print(f"{length} tokens, {kind} {number + 1}", flush=True)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="a folder of texts of over 64k tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--methods", default="auto,none,yarn")
    parser.add_argument("--lengths", type=parse_lengths, default="8k,16k,32k")
    parser.add_argument("--documents", type=int, default=3, help="for each filler and length")
    parser.add_argument("--fillers", default="text,passkey")
    parser.add_argument("--dtype")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()

    stock, tokenizer = (
        Placement.choose(dtype=args.dtype).load(args.model),
        load_tokenizer(args.model),
    )
    folders = {"text": args.text, "passkey": None}
    fillers = {kind: filler_of(folders[kind], tokenizer) for kind in args.fillers.split(",")}
    path = args.out / f"reach-{Path(args.model).name.lower()}.json"
    results = checks.json_object(path) if path.exists() else {"format_version": 1, "lengths": {}}
    results |= {"model": args.model, "window": window_of(stock), "dtype": dtype_name(stock.dtype)}

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    for length in (
        n for n in [window_of(stock), *args.lengths] if str(n) not in results["lengths"]
    ):
        models, seconds = {}, {}
        for name in args.methods.split(",") if length > window_of(stock) else ["none"]:
            models[name], started = copy.deepcopy(stock), speed.now()
            if name != "none":
                hf_posenc.patch(models[name], name, max_length=length)
            seconds[name] = speed.now() - started
        found = measure(models, stock, fillers, length, args.documents, encode)
        for name, model in models.items():
            scheme = hf_posenc.describe(model)
            found[name] |= {"scheme": scheme and to_dict(scheme), "patch": seconds[name]}
        results["lengths"][str(length)] = found
        args.out.mkdir(parents=True, exist_ok=True)
        write_json(path, results)
    print(reach_views.table(results))
    path.with_suffix(".png").write_bytes(reach_views.picture(results))


if __name__ == "__main__":
    main()
