"""Time and memory against the unpatched model, as ratios within one run.

    python benchmarks/speed.py time --methods self-extend,dca,dynamic-yarn --length 8k
    python benchmarks/speed.py training --layers 2
    python benchmarks/speed.py memory --layers 2 --lengths 4k,8k,16k
    python benchmarks/speed.py host --lengths 8k,128k

The model has the shape of SmolLM-135M and random weights, so nothing is downloaded. Those have no
retrieval heads: `reach.py` times `auto`.
"""

import argparse
import collections
import contextlib
import statistics
import time
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import hf_posenc
from hf_posenc.attention.metadata import HostMetadata
from hf_posenc.forward.prefix_cache import cache_keyword
from hf_posenc.lengths import parse_length, parse_lengths
from hf_posenc.patching.routing import Router
from hf_posenc.runs.devices import Placement

STEPS, VOCABULARY = 48, 49152
HOST_WORK = [(Router, "before"), (Router, "after"), (HostMetadata, "tiles")]


def build(placement: Placement, layers: int):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=placement.dtype)
    return model.to(placement.device).eval()


@torch.no_grad()
def timed(model, ids, cache=None):
    """Return the seconds of one call, and the cache after it."""
    start, name = time.perf_counter(), cache_keyword(model)
    output = model(ids, logits_to_keep=1, use_cache=True, **{name: cache})
    output.logits.sum().item()
    return time.perf_counter() - start, output[name]


def against_none(*seconds: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: [statistics.median(own[name]) / statistics.median(own["none"]) for own in seconds]
        for name in seconds[0]
    }


def compare_time(models: dict, ids: torch.Tensor, rounds: int) -> dict[str, list[float]]:
    """Return the median time of prefill and of decoding, against those of ``none``.

    Methods take turns, call by call, so that a slow moment of the machine hits them all.
    """
    prefill, decode = collections.defaultdict(list), collections.defaultdict(list)
    for model in models.values():
        timed(model, ids[:, :64])
    for _ in range(rounds):
        caches = {}
        for name, model in models.items():
            seconds, caches[name] = timed(model, ids[:, :-STEPS])
            prefill[name].append(seconds)
        for token in ids[:, -STEPS:].split(1, 1):
            for name, model in models.items():
                decode[name].append(timed(model, token, caches[name])[0])
    return against_none(prefill, decode)


def compare_training(models: dict, ids: torch.Tensor, rounds: int) -> dict[str, list[float]]:
    """Likewise for a forward and backward pass of the layers, without the head."""
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model.model(ids, use_cache=False).last_hidden_state.square().mean().backward()
            model.model.embed_tokens.weight.grad[0, 0].item()
            seconds[name].append(time.perf_counter() - start)
    return against_none(seconds)


def peak_bytes(work, device: torch.device) -> int:
    """Return the most that the tensors of some work take at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


def filled_cache(model, batch: int, length: int) -> DynamicCache:
    """Return a cache of random keys and values, which spares the prefill."""
    cache, config = DynamicCache(), model.config
    shape = batch, config.num_key_value_heads, length, config.head_dim
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, *shape, dtype=model.dtype, device=model.device), layer)
    return cache


def memory(model, ids: torch.Tensor) -> list[int]:
    """Return the peak of a prefill with its decoding steps, and that of the steps alone."""

    def decode(cache) -> None:
        for token in ids[:, -STEPS:].split(1, 1):
            timed(model, token, cache)

    works = (
        lambda: decode(timed(model, ids[:, :-STEPS])[1]),
        lambda: decode(filled_cache(model, 1, ids.shape[1] - STEPS)),
    )
    return [peak_bytes(work, ids.device) for work in works]


def host_seconds(placement: Placement, method: str, length: int, batch: int) -> float:
    """Return the median time of our hooks and of cutting tiles, in a step of ``generate``."""
    spent = [0.0]

    def timing(function):
        def call(*args, **kwargs):
            start, result = time.perf_counter(), function(*args, **kwargs)
            spent[-1] += time.perf_counter() - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in HOST_WORK:
            stack.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name))))
        model = hf_posenc.patch(build(placement, 1), method, max_length=length)
        model.lm_head.register_forward_hook(lambda *_: spent.append(0.0))
        ids = torch.randint(3, VOCABULARY, (batch, length - STEPS), device=model.device)
        given = {cache_keyword(model): filled_cache(model, batch, ids.shape[1] - 1)}
        model.generate(ids, max_new_tokens=12, min_new_tokens=12, pad_token_id=0, **given)
    return statistics.median(spent[2:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "training", "memory", "host"])
    parser.add_argument("--methods", default="self-extend,dca,dynamic-yarn")
    parser.add_argument("--length", type=parse_length, default=8192)
    parser.add_argument("--lengths", type=parse_lengths, default="4k,8k,16k")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    args = parser.parse_args()

    placement, methods = Placement.choose(args.device, args.dtype), args.methods.split(",")
    print(f"{placement.device}, {placement.dtype}")
    if args.measure == "host":
        print("method, batch, ms at", *args.lengths)
        for name, batch in ((name, batch) for name in methods for batch in (1, 8)):
            found = (host_seconds(placement, name, length, batch) for length in args.lengths)
            print(f"{name:14}", batch, *(f"{1000 * x:.2f}" for x in found), flush=True)
        return
    length = args.lengths[-1] if args.measure == "memory" else args.length
    models = {"none": build(placement, args.layers)}
    for name in methods:
        models[name] = hf_posenc.patch(build(placement, args.layers), name, max_length=length)
    ids = torch.randint(VOCABULARY, (1, length), device=placement.device)
    if args.measure == "memory":
        print("method, peak MiB with the prefill / of decoding alone, at", *args.lengths)
        for name, model in models.items():
            peaks = (memory(model, ids[:, :length]) for length in args.lengths)
            print(f"{name:14}", *(f"{a / 2**20:.0f}/{b / 2**20:.1f}" for a, b in peaks), flush=True)
        return
    compare = compare_time if args.measure == "time" else compare_training
    print("method,", "prefill and decoding" if args.measure == "time" else "step", "against none")
    for name, ratios in compare(models, ids, args.rounds).items():
        print(f"{name:14}", *(f"{ratio:.2f}x" for ratio in ratios))


if __name__ == "__main__":
    main()
