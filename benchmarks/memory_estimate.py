"""The estimate of ``--dry-run`` beside the measured peak of two training steps, on random models.

    python benchmarks/memory_estimate.py
    python benchmarks/memory_estimate.py --lengths 1k trainer.gradient_checkpointing=true

The peak is that of the tensors in the device's allocator, weights included. Arguments of the form
``key=value`` are overrides of the recipe.
"""

import argparse
import gc
import os
import tempfile
from pathlib import Path

import torch
import transformers
from gpu_training import byte_tokenizer
from torch.profiler import ProfilerActivity, profile

import hf_posenc
from hf_posenc.lengths import parse_lengths

SHAPES = {
    "SmolLM-135M, 3 layers": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=256,
        tie_word_embeddings=True,
    ),
    "Qwen3-8B at an eighth of its width, 4 layers": transformers.Qwen3Config(
        vocab_size=18992,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
        max_position_embeddings=256,
    ),
}


def estimated_and_measured(
    config, length: int, overrides: list[str], dtype: str
) -> tuple[int, int]:
    """Return the bytes that a recipe is said to need, and the most that it holds."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        # Weights that are stored in the dtype of the run would be mapped, and not allocated.
        transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(model)
        byte_tokenizer().save_pretrained(model)
        trainer = {"max_steps": 2, "save_strategy": "no"}
        recipe = {"model": model, "max_length": length, "trainer": trainer}

        def work() -> int:
            out = Path(folder, "out")
            found = hf_posenc.train(recipe, overrides, out=out, dtype=dtype, progress=False)
            return found["memory"]["total"]

        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            return work(), torch.cuda.max_memory_allocated()
        # The profiler sees only its own thread, and transformers loads weights in others.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            estimated = work()
            gc.collect()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return estimated, int(torch.tensor(sizes).cumsum(0).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--lengths", default="1k,4k")
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name, config in SHAPES.items():
        for length in parse_lengths(args.lengths):
            said, held = estimated_and_measured(config, length, args.overrides, args.dtype)
            print(
                f"{name}, {length} tokens: estimated {said / 2**20:.0f} MiB, "
                f"measured {held / 2**20:.0f} MiB, {said / held - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
