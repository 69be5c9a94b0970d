"""Check all that differs on CUDA against the CPU, and time an 8B-shaped model beside stock.

    make gpu-check

It needs no network. Every model has random weights, so the retrieval heads are named: every fifth.
It prints Markdown tables, and exits with 1 if a check fails. `--device cpu --tiny` runs its logic.
"""

import argparse
import copy
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import gpu_training
import speed
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import hf_posenc
from hf_posenc.attention import fused
from hf_posenc.forward.prefix_cache import cache_keyword
from hf_posenc.lengths import format_length
from hf_posenc.patching.caches.positions import ATTRIBUTE

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
SMALL |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.05}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_8B |= {"num_hidden_layers": 32, "num_key_value_heads": 8, "vocab_size": 128256}
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The relative error that each dtype may have, against fp32 on the CPU."""
SPARSE = "auto, a fifth of the heads"
METHODS = ["yarn", "dynamic-yarn", "self-extend", "dca", SPARSE, "alibi", "sinusoidal"]
STEPS = 16
Check = Callable[[], float | None]


def build(shape: dict, window: int, method: str, length: int, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    config = LlamaConfig(**shape, max_position_embeddings=window, eos_token_id=None)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return extend(model, method, length)


def extend(model, method: str, length: int):
    if method != SPARSE:
        return hf_posenc.patch(model, method, **{} if method == "none" else {"max_length": length})
    layers, heads = model.config.num_hidden_layers, model.config.num_key_value_heads
    chosen = [divmod(n, heads) for n in range(0, layers * heads, 5)]
    return hf_posenc.patch(model, max_length=length, retrieval_heads=chosen)


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.cpu().float() - expected).norm() / expected.norm())


def logits_and_gradient(model, ids: torch.Tensor, padded: bool) -> list[torch.Tensor]:
    """Return the logits of a prefill and of decoding steps, and a gradient of a whole pass."""
    ids, name = ids.to(model.device), cache_keyword(model)
    mask = torch.ones_like(ids)
    mask[0, : 5 * padded] = 0
    with torch.no_grad():
        output = model(ids[:, :-2], attention_mask=mask[:, :-2], use_cache=True)
        rows = [output.logits[:, 5:]]
        for end in (ids.shape[1] - 1, ids.shape[1]):
            given = {"attention_mask": mask[:, :end], name: output[name]}
            rows.append(model(ids[:, end - 1 : end], **given).logits)
    loss = model(ids, attention_mask=mask, use_cache=False).logits[:, 5:].float().square().sum()
    (gradient,) = torch.autograd.grad(loss / 100, model.model.layers[0].self_attn.k_proj.weight)
    return [rows[0], torch.cat(rows[1:], 1), gradient]


def against_cpu(reference, ids, device, dtype, *, flash_only: bool = False) -> float:
    model, errors = copy.deepcopy(reference).to(device, dtype), []
    backends = [SDPBackend.FLASH_ATTENTION]
    backends += [] if flash_only else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    for padded in (False,) if flash_only else (False, True):
        expected = logits_and_gradient(reference, ids, padded)
        with sdpa_kernel(backends):
            errors += map(error, logits_and_gradient(model, ids, padded), expected)
    return max(errors)


def compiled_decoding(reference, ids, device) -> float:
    """Decode over a static cache as one graph, which on CUDA is a CUDA graph."""
    how = (
        {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "eager", "mode": None}
    )
    config = CompileConfig(fullgraph=True, **how)
    config._compile_all_devices = True
    torch.compiler.reset()
    model, ids = copy.deepcopy(reference).to(device), ids[:, :-STEPS].to(device)
    options = {"max_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, cache_implementation="static", compile_config=config, **options)
    with torch.no_grad():
        expected = reference(found.sequences.cpu()).logits[:, -STEPS - 1 : -1]
    return error(torch.stack(found.logits, 1), expected)


def checks(device: torch.device, tiny: bool) -> Iterator[tuple[str, float, Check]]:
    """Yield the name of each check, its tolerance, and what runs it."""
    window = 16 if tiny else 512
    ids = torch.randint(512, (2, 4 * window), generator=torch.Generator().manual_seed(0))
    dtypes = [torch.float32, torch.bfloat16] if tiny else list(TOLERANCES)
    kernels = [fused.CudaEfficient, fused.CudaFlash] if device.type == "cuda" else [fused.CpuFlash]
    for kernel, dtype in ((kernel, dtype) for kernel in kernels for dtype in dtypes):
        for width in (64, 128) if kernel is not fused.CudaFlash or dtype.itemsize == 2 else ():
            run = functools.partial(fused.check, kernel, device, dtype, width, True)
            yield f"{kernel.__name__} kernel, {dtype}, heads of {width}", 0, run
    for method in ["yarn", SPARSE] if tiny else METHODS:
        reference = build(SMALL, window, method, 4 * window)
        for dtype in dtypes:
            run = functools.partial(against_cpu, reference, ids, device, dtype)
            yield f"{method}, {dtype}", TOLERANCES[dtype], run
        if method == "yarn":
            yield (
                "yarn, flash back end",
                TOLERANCES[dtypes[-1]],
                functools.partial(run, flash_only=True),
            )
        if method in ("dynamic-yarn", SPARSE):
            run = functools.partial(compiled_decoding, reference, ids, device)
            yield f"{method}, compiled decoding", TOLERANCES[torch.float32], run


def outcome(tolerance: float, run: Check) -> tuple[bool, str]:
    try:
        found = run()
    except Exception as failure:
        return False, f"{failure!r}"[:200]
    return (True, "") if found is None else (found < tolerance, f"relative error {found:.0e}")


def results(device: torch.device, tiny: bool) -> Iterator[tuple[str, bool, str]]:
    for name, tolerance, run in checks(device, tiny):
        yield name, *outcome(tolerance, run)
    yield from [] if tiny else gpu_training.checks(device)


def generation_costs(model, ids: torch.Tensor) -> list[float]:
    """Return the seconds of the prefill and of a decoding step, and the bytes of the cache."""
    ends: list[float] = []

    def note(_ids, scores):
        scores.sum().item()
        ends.append(time.perf_counter())
        return scores

    options = {"max_new_tokens": STEPS, "logits_processor": [note], "return_dict_in_generate": True}
    start, cache = time.perf_counter(), model.generate(ids, **options)[cache_keyword(model)]
    held = sum(x.nbytes for layer in cache.layers for x in (layer.keys, layer.values))
    extra = getattr(cache, ATTRIBUTE, None)
    held += sum(buffer.data.nbytes for buffer in extra.buffers()) if extra else 0
    return [ends[0] - start, statistics.median(map(float.__sub__, ends[1:], ends)), held]


def with_peak(model, ids: torch.Tensor) -> list[float]:
    costs: list[float] = []
    peak = speed.peak_bytes(lambda: costs.extend(generation_costs(model, ids)), ids.device)
    return [*costs, peak]


def timings(device: torch.device, tiny: bool) -> Iterator[list[str]]:
    """Yield a table's rows. The window is 8k, and the lengths are 4 and 16 times that."""
    shape, window = (SMALL, 16) if tiny else (LLAMA_8B, 8192)
    model = build(shape, window, "none", window, device, torch.bfloat16)
    for length in (4 * window, 16 * window):
        ids = torch.randint(shape["vocab_size"], (1, length - STEPS), device=device)
        for method in ("none", SPARSE, "self-extend", "dynamic-yarn"):
            generation_costs(extend(model, method, length), ids[:, : 2 * window - STEPS])
            gc.collect()
            costs = with_peak(model, ids)
            if method == "none":
                stock = costs
            ratios = (f"{a / b:.2f}x" for a, b in zip(costs, stock, strict=True))
            yield [format_length(length), method, f"{costs[0]:.1f} s", *ratios]


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small sizes, and no parallel training")
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}\n\n| Check | Result | |\n|---|---|---|")
    failures = 0
    for check, passed, detail in results(args.device, args.tiny):
        show(check, "pass" if passed else "**FAIL**", detail)
        failures += not passed
    print("\n| Length | Method | Prefill | Against stock | Decoding | KV cache | Peak memory |")
    print("|---" * 7 + "|")
    for row in timings(args.device, args.tiny):
        show(*row)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
