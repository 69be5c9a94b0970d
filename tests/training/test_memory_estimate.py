"""The memory that a dry run estimates, against the allocator and against the named hardware."""

import json
import re
import runpy
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import hf_posenc
from hf_posenc.runs.cache_size import cache_bytes_under
from hf_posenc.training.hardware import Hardware
from hf_posenc.training.recipe_file import read_recipe, shipped

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
EIGHT_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIGS = {
    "meta-llama/Meta-Llama-3-8B": transformers.LlamaConfig(
        **EIGHT_B, vocab_size=128256, intermediate_size=14336, max_position_embeddings=8192
    ),
    "Qwen/Qwen3-8B": transformers.Qwen3Config(
        **EIGHT_B, num_hidden_layers=36, intermediate_size=12288, max_position_embeddings=40960
    ),
}


@pytest.mark.parametrize(
    ("family", "length", "overrides"),
    [("llama", 512, []), ("qwen3", 2048, ["trainer.gradient_checkpointing=true"])],
)
def test_the_estimate_is_within_a_quarter_of_the_peak(family, length, overrides, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    measure = runpy.run_path(str(BENCHMARKS / "memory_estimate.py"))["estimated_and_measured"]
    config = tiny.config(family, intermediate_size=192)
    estimated, measured = measure(config, length, overrides, "float32")
    assert estimated == pytest.approx(measured, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped() if name.endswith("gpu")])
def test_a_gpu_recipe_fits_the_hardware_that_it_names(name, tmp_path):
    CONFIGS[read_recipe(name).model].save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    changes = {"model": tmp_path, "eval": None, "trainer.max_steps": 1}
    # With the sequences in their order, the one step takes a whole one.
    late = {"trainer.train_sampling_strategy": "sequential"}
    (text := tmp_path / "text.txt").write_text("\n".join(map(str, range(50_000))))
    summary = hf_posenc.train(name, changes | late, text=text, dry_run=True, hardware="H100")
    assert summary["data"]["longest"] == 2 ** (
        17 if "8gpu" in name else 12 if "auto" in name else 15
    )
    assert summary["hardware"]["fits"]
    count, gigabytes = re.search(
        r"fits (\w+) GPUs? of (\d+) GB", shipped()[name].read_text()
    ).groups()
    assert summary["processes"] == {"one": 1, "eight": 8}[count]
    assert summary["memory"]["parts"]["weights"] * summary["processes"] > 2 * 8e9
    assert 1.25 * summary["memory"]["total"] < int(gigabytes) * 1e9


@pytest.mark.parametrize(
    ("typed", "count", "gigabytes"),
    [
        ("8xH100", 8, 80),
        (" 4 x NVIDIA a100-40GB ", 4, 40),
        ("RTX 4090", None, 24),
        ("2x24gb", 2, 24),
        ("A100 40 GB", None, 40),
        ("16GiB", None, 17.179869184),
    ],
)
def test_hardware_as_users_name_it(typed, count, gigabytes):
    hardware = Hardware.parse(typed)
    assert (hardware.count, hardware.bytes) == (count, pytest.approx(gigabytes * 1e9))


@pytest.mark.slow
def test_a_dry_run_plans_for_named_hardware_and_says_what_fits(command):
    shape = EIGHT_B | {"num_hidden_layers": 4, "intermediate_size": 12288}
    transformers.LlamaConfig(**shape, max_position_embeddings=8192).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("text.txt").write_text("\n".join(map(str, range(20_000))))
    data = {"sources": "text.txt"}
    recipe = {"model": "model", "max_length": "64k", "data": data, "trainer": {"max_steps": 1}}
    recipe |= {"batches": {"tails": 1}, "options": {"retrieval_heads": 0.25}, "method": "auto"}

    def planned(*overrides, hardware="4xA100-40GB"):
        return hf_posenc.train(recipe, overrides, dry_run=True, hardware=hardware)

    summary = planned("trainer.tf32=true")
    assert (summary["processes"], summary["dtype"]) == (4, "bfloat16")
    assert summary["cache_in_use"]["scheme"] < summary["cache_in_use"]["stock"] == 2**30
    assert not summary["hardware"]["fits"]
    advised = summary["hardware"]["advice"].splitlines()[1:]
    assert len(advised) >= 2 and not any("cp_size" in line for line in advised)
    for line in (advised[0], advised[-1]):
        assert planned(*line.partition("(")[0].split())["hardware"]["fits"]

    Path("recipe.yaml").write_text(json.dumps(recipe))
    code, out, _ = command("train", "recipe.yaml", "--dry-run", "--hardware", "T4 4GB")
    assert code == 0 and "in float32" in out and "No other layout fits" in out
    for words, message in {
        ("--hardware", "H100"): "give --dry-run and no --device",
        ("--dry-run", "--hardware", "H1000"): "Did you mean 'h100'",
        ("--dry-run", "--hardware", "3xL4", "trainer.parallelism_config.cp_size=2"): "names 3",
    }.items():
        code, _, error = command("train", "recipe.yaml", *words)
        assert code == 2 and message in error


def test_the_smaller_cache_is_counted_as_generate_keeps_it():
    model = tiny.extended("sparse", max_position_embeddings=1024)
    cache = model.generate(
        tiny.tokens(4000), max_new_tokens=2, return_dict_in_generate=True
    ).past_key_values
    counted = cache_bytes_under(hf_posenc.describe(model), model.config, 4000, torch.float32)
    assert counted == pytest.approx(cache.nbytes, rel=0.15)
