"""Time and memory against the unpatched model, as ratios within one run.

    python benchmarks/speed.py time --methods auto,dynamic-yarn --length 8k
    python benchmarks/speed.py memory --methods auto,dynamic-yarn --lengths 2k,4k,8k,16k

The model has the shape of SmolLM-135M and random weights, so nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_posenc
from hf_posenc.forward.prefix_cache import cache_keyword
from hf_posenc.lengths import parse_length, parse_lengths
from hf_posenc.runs.devices import Placement

STEPS, VOCABULARY = 48, 49152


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


def timed(model, ids, cache=None):
    """Return the seconds of one call, and the cache after it."""
    start, name = time.perf_counter(), cache_keyword(model)
    output = model(ids, logits_to_keep=1, use_cache=True, **{name: cache})
    output.logits.sum().item()
    return time.perf_counter() - start, output[name]


def compare_time(models: dict, ids: torch.Tensor, rounds: int) -> dict[str, list[float]]:
    """Return the median time of prefill and of decoding, against those of ``none``.

    Methods take turns, call by call, so that a slow moment of the machine hits them all.
    """
    prefill, decode = ({name: [] for name in models} for _ in range(2))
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
    return {
        name: [statistics.median(t[name]) / statistics.median(t["none"]) for t in (prefill, decode)]
        for name in models
    }


def peak_bytes(model, ids: torch.Tensor) -> int:
    """The most that tensors take beyond the weights, over a prefill and two decoding steps."""

    def work() -> None:
        cache = timed(model, ids[:, :-2])[1]
        for token in ids[:, -2:].split(1, 1):
            timed(model, token, cache)

    if ids.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--methods", default="auto,dynamic-yarn")
    parser.add_argument("--length", type=parse_length, default=8192)
    parser.add_argument("--lengths", type=parse_lengths, default="2k,4k,8k,16k")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    args = parser.parse_args()

    placement = Placement.choose(args.device, args.dtype)
    length = args.length if args.measure == "time" else args.lengths[-1]
    models = {
        name: hf_posenc.patch(build(placement, args.layers), name, max_length=length)
        for name in ["none", *args.methods.split(",")]
    }
    ids = torch.randint(VOCABULARY, (1, length), device=placement.device)
    print(f"{placement.device}, {placement.dtype}, {args.layers} layers")
    if args.measure == "time":
        print("method, prefill and decoding against none")
        for name, ratios in compare_time(models, ids, args.rounds).items():
            print(f"{name:14}", *(f"{ratio:.2f}x" for ratio in ratios))
        return
    print("method, peak MiB at", *args.lengths)
    for name, model in models.items():
        peaks = (peak_bytes(model, ids[:, :length]) / 2**20 for length in args.lengths)
        print(f"{name:14}", *(f"{peak:8.1f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
