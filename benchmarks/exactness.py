"""The largest change in a real model's fp32 logits from a cache, padding and a batch neighbour.

python benchmarks/exactness.py
"""

import argparse

import torch
from transformers import AutoTokenizer, DynamicCache

import hf_posenc
from hf_posenc.data import text
from hf_posenc.forward.prefix_cache import cache_keyword

KEPT = 64


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--methods", default="auto,dynamic-yarn")
    args = parser.parse_args()

    model = hf_posenc.load(args.model, dtype=torch.float32)
    window = model.config.max_position_embeddings
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text.built_in()[0], verbose=False)
    length, padding = window + window // 4, 100
    batch = torch.tensor(tokens[: 2 * (length + padding)]).view(2, -1)
    mask = torch.ones_like(batch)
    mask[0, :padding] = 0
    ids = batch[:1, padding:]
    stock = model(ids[:, :window], logits_to_keep=KEPT).logits
    for method in args.methods.split(","):
        hf_posenc.patch(model, method, factor=4)
        inside = model(ids[:, :window], logits_to_keep=KEPT).logits
        whole = model(ids, logits_to_keep=KEPT, use_cache=False).logits
        cache, pieces, start = {cache_keyword(model): DynamicCache()}, [], 0
        for stop in (window - 7, *(length + padding - n for n in (KEPT, 3, 2, 1, 0))):
            inputs = {"input_ids": batch[:, start:stop], "attention_mask": mask[:, :stop]}
            pieces.append(model(**inputs, **cache, logits_to_keep=KEPT).logits[:1])
            start = stop
        gaps = (inside - stock).abs().max(), (torch.cat(pieces[2:], 1) - whole).abs().max()
        print(f"{method}: {gaps[0]:.0e} from stock inside the window, {gaps[1]:.0e} from one pass")


if __name__ == "__main__":
    main()
