"""The plugin in a real vLLM, on a CPU or a GPU, against the logits of ``hf_posenc.load``.

``make test-vllm`` runs this file. The engines start in this process where they can, since
importing vLLM takes longer than running a tiny model. vLLM changes the classes of transformers that
it runs, so the models are saved and the references computed in a second process.
"""

import contextlib
import csv
import functools
import gc
import importlib.util
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import hf_posenc

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM"),
]

WINDOW, TARGET, BLOCK = 64, 512, 16
SHAPE = {
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "hidden_size": 256,
    "intermediate_size": 128,
    "initializer_range": 0.1,
    "max_position_embeddings": WINDOW,
}
# The layers differ in their retrieval heads, and so do the two halves that two ranks get.
RETRIEVAL_HEADS = [(1, 1), (2, 0), (2, 1), (2, 3)]
SHORT_BANDS = {"streaming_start": 2 * WINDOW, "band_far_distances": [WINDOW // 4, 1]}
AUTO = {"method": "auto", "retrieval_heads": RETRIEVAL_HEADS, **SHORT_BANDS}
ENGINE = {
    "dtype": "float32",
    "enforce_eager": not torch.cuda.is_available(),
    "skip_tokenizer_init": True,
    "block_size": BLOCK,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 56,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.1,
    "disable_log_stats": False,
}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
TOLERANCE = 1e-3


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@functools.cache
def second_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def without_vllm(function, *arguments):
    return second_process().submit(function, *arguments).result()


def save_model(folder, family, changes, scheme):
    model = tiny.model(family, **SHAPE | changes)
    if scheme["method"] != "none":
        hf_posenc.patch(model, max_length=TARGET, **scheme)
    hf_posenc.save(model, folder, tokenizer=tiny.tokenizer())


def saved(folder, family="llama", changes=None, **scheme):
    without_vllm(save_model, folder, family, changes or {}, scheme or AUTO)
    return folder


def log_probabilities(folder, dtype, sequences):
    """Return, for each position of each sequence, the log-probabilities of the next token."""
    model = hf_posenc.load(folder, dtype=dtype)
    logits = [tiny.logits(model, torch.tensor([ids]))[0] for ids in sequences]
    return [own.float().log_softmax(-1).numpy() for own in logits]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("auto"))


@contextlib.contextmanager
def engine(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = LLM(str(folder), **ENGINE | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def prompts(*lengths):
    return [tiny.tokens(length, seed=length)[0].tolist() for length in lengths]


def generate(llm, prompts, new_tokens=6, score_prompts=True, **keywords):
    from vllm import SamplingParams

    asked = SamplingParams(
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        logprobs=0,
        # Scoring a prompt makes vLLM skip its prefix cache.
        prompt_logprobs=0 if score_prompts else None,
    )
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(inputs, asked, use_tqdm=False, **keywords)


def errors(answers, folder, dtype=torch.float32):
    """Return how far each log-probability of vLLM is from that of a folder in transformers."""
    sequences = [[*answer.prompt_token_ids, *answer.outputs[0].token_ids] for answer in answers]
    references = without_vllm(log_probabilities, folder, dtype, sequences)
    found = []
    for answer, ids, reference in zip(answers, sequences, references, strict=True):
        steps = [*(answer.prompt_logprobs or [None])[1:], *answer.outputs[0].logprobs]
        for position, step in enumerate(steps, len(ids) - len(steps)):
            token = ids[position]
            found.append(abs(step[token].logprob - reference[position - 1, token]))
    return torch.tensor(found)


def assert_runs_like_load(folder, **options):
    """The prompts end inside the window, cross its edge as they decode, and reach the target."""
    with engine(folder, **options) as llm:
        assert llm.model_config.max_model_len == TARGET
        answers = generate(llm, prompts(1, WINDOW - 3, 2 * WINDOW - 2, TARGET - 6))
    assert errors(answers, folder).max() < TOLERANCE


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def test_chunked_prefill_and_mixed_lengths(folder):
    assert_runs_like_load(folder)


def test_compiled(folder):
    assert_runs_like_load(folder, enforce_eager=False)


@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers(folder, option):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs")
    assert_runs_like_load(folder, **{option: 2})


def test_prefix_caching(folder):
    [document], [question] = prompts(400), prompts(40)
    # They part from the document inside the window, just past it, and far from either end.
    shared = [48, 80, 240, 400]
    later = [document[:length] + question for length in shared]
    with engine(folder) as llm:
        answers = generate(llm, [document], score_prompts=False)
        reusing = generate(llm, later, score_prompts=False)
        llm.reset_prefix_cache()
        together = generate(llm, [later[0], later[0][:-1], later[2]], score_prompts=False)
    assert [answer.num_cached_tokens for answer in reusing] == shared
    assert together[1].num_cached_tokens > 0
    assert errors(answers + reusing + together, folder).max() < TOLERANCE


@pytest.mark.parametrize(("bands", "blocks"), [({}, 56), (SHORT_BANDS, 64)])
def test_preemption_in_a_pool_that_stock_would_not_fit_in(tmp_path, bands, blocks):
    # Stock needs 96 such blocks, of a third of all heads, for one sequence of the target length.
    # With a later streaming_start, each of two caches holds one more window: 4 blocks.
    folder = saved(tmp_path, method="auto", retrieval_heads=RETRIEVAL_HEADS, **bands)
    with engine(folder, num_gpu_blocks_override=blocks) as llm:
        assert len(scheduler_of(llm).kv_cache_config.kv_cache_groups) == 3
        answers = generate(llm, prompts(40, 50, 90, 100), new_tokens=150, score_prompts=False)
        answers += generate(llm, prompts(TARGET - 6))
        [preemptions] = [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"]
    assert preemptions > 0
    assert errors(answers, folder).max() < TOLERANCE


@pytest.mark.parametrize(("heads", "share"), [(RETRIEVAL_HEADS, 0.5), ("all", 1)])
def test_the_cache_is_never_larger_than_stocks(tmp_path, heads, share):
    from vllm import SamplingParams

    held = {}
    with engine(saved(tmp_path, method="auto", retrieval_heads=heads)) as llm:
        scheduler = scheduler_of(llm)
        pool = scheduler.kv_cache_manager.block_pool
        block_bytes = ENGINE["kv_cache_memory_bytes"] // pool.num_gpu_blocks
        asked = SamplingParams(max_tokens=TARGET - 1, ignore_eos=True, detokenize=False)
        llm.llm_engine.add_request("0", {"prompt_token_ids": [5]}, asked)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            for request in scheduler.running:
                blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
                held[request.num_computed_tokens] = blocks * block_bytes
    bytes_per_token = 3 * 4 * 2 * 32 * 4  # layers, heads, key and value, head size, fp32
    stock = {length: -(-length // BLOCK) * BLOCK * bytes_per_token for length in held}
    assert max(held[length] / stock[length] for length in held) == pytest.approx(1, abs=0.01)
    assert held[TARGET - 8] <= 1.01 * share * stock[TARGET - 8]


def test_streaming_heads_from_the_window_on(tmp_path):
    assert_runs_like_load(saved(tmp_path, method="auto", retrieval_heads=RETRIEVAL_HEADS))


@pytest.mark.parametrize("method", ["self-extend", "rerope", "dca", "dynamic-ntk", "dynamic-yarn"])
def test_other_schemes(tmp_path, method):
    assert_runs_like_load(saved(tmp_path, method=method, log_n=method == "rerope"))


LLAMA_3_1 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": WINDOW // 4,
}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_1},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": SLIDING,
    "gemma3_text": SLIDING,
    "phi3": {"original_max_position_embeddings": WINDOW},
    "smollm3": {"no_rope_layers": [0, 1, 1]},
    "olmo2": {},
    "granite": {},
    "cohere": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(tmp_path, family):
    assert_runs_like_load(saved(tmp_path, family, FAMILIES[family]))


def experts_in_torch(output, x, gate_up, down, _bias, _down_bias, weights, chosen, *_):
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen.long()], x).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up
    output.copy_(torch.einsum("tkoi,tki,tk->to", down[chosen.long()], hidden, weights))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_mixtures_of_experts(tmp_path, monkeypatch, family):
    # Not every CPU build has the kernel for experts. A GPU runs vLLM's own.
    on_a_cpu = "vllm.model_executor.layers.fused_moe.experts.cpu_moe"
    monkeypatch.setattr(f"{on_a_cpu}.cpu_fused_moe", experts_in_torch)
    monkeypatch.setattr(f"{on_a_cpu}.cpu_prepack_moe_weight", lambda weight, _: weight)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    assert_runs_like_load(saved(tmp_path, family, experts))


def test_a_save_of_the_first_release_which_names_the_stock_class(tmp_path):
    config = json.loads((saved(tmp_path) / "config.json").read_text())
    del config["auto_map"], config["attn_implementation"]
    config["architectures"] = ["LlamaForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_runs_like_load(tmp_path)


def test_half_precision_is_as_near_to_transformers_as_stocks(folder, tmp_path):
    mean_errors = []
    for own in (folder, saved(tmp_path, method="yarn")):
        with engine(own, dtype="bfloat16", block_size=32) as llm:
            answers = generate(llm, prompts(200, 400, 500))
        mean_errors.append(errors(answers, own, torch.bfloat16).mean())
    ours, stock = mean_errors
    assert ours < 1.25 * stock


def test_quantized_weights(folder, tmp_path):
    """The weights are stored in fp8. The reference gets the same values in fp32."""
    quantized, reference = (shutil.copytree(folder, tmp_path / name) for name in ("fp8", "fp32"))
    stored = load_file(folder / "model.safetensors")
    rounded = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        scale = stored[name].abs().amax(1, keepdim=True).log2().ceil().exp2() / 256
        stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scale
        rounded[name] = stored[name].float() * scale
    save_file(stored, quantized / "model.safetensors")
    save_file(rounded, reference / "model.safetensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }
    (quantized / "config.json").write_text(json.dumps(config))
    with engine(quantized, dtype="bfloat16") as llm:
        answers = generate(llm, prompts(400))
    # The noise of bf16 is well below what the rounding to fp8 does.
    assert errors(answers, reference).mean() < 0.4 * errors(answers, folder).mean()


def save_adapters(folder, own, other):
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(hf_posenc.load(folder), lora)
    hf_posenc.save(adapted, own)
    hf_posenc.save(hf_posenc.patch(adapted, "yarn", max_length=TARGET), other)


def test_lora(folder, tmp_path):
    from vllm.lora.request import LoRARequest

    own, other = tmp_path / "own", tmp_path / "other"
    without_vllm(save_adapters, folder, own, other)
    # vLLM's LoRA kernels for a GPU take half precision only.
    with engine(folder, enable_lora=True, dtype="bfloat16") as llm:
        with pytest.raises(ValueError, match="saved under yarn"):
            llm.llm_engine.add_lora(LoRARequest("other", 2, str(other)))
        adapted = generate(llm, prompts(400), lora_request=LoRARequest("own", 1, str(own)))
        plain = generate(llm, prompts(400))
    assert errors(adapted, own).mean() < 0.1 * errors(adapted, folder).mean()
    assert errors(plain, folder).mean() < 0.1 * errors(plain, own).mean()


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache_dtype": "fp8"}, "quantized cache"),
        ({"speculative_config": NGRAM}, "speculative decoding"),
        ({"runner": "pooling"}, "pooling model"),
        ({"convert": "embed"}, "pooling model"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
        ({"max_model_len": 2 * TARGET}, "max.model.len"),
        ({"hf_overrides": {"max_position_embeddings": 2 * TARGET}}, "edited"),
        ({"hf_overrides": {"rope_parameters": LLAMA_3_1}}, "--hf-overrides"),
    ],
)
def test_options_that_are_refused_at_the_start(folder, options, named):
    from vllm import EngineArgs

    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(folder), **options).create_engine_config()


@pytest.mark.parametrize(
    ("family", "method", "named"),
    [("llama", "alibi", "alibi"), ("lfm2", "self-extend", "lfm2 has layers of the type conv")],
)
def test_models_that_are_refused_at_the_start(tmp_path, family, method, named):
    from vllm import EngineArgs

    layers = {"layer_types": ["conv", "full_attention", "conv"]} if family == "lfm2" else {}
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(saved(tmp_path, family, layers, method=method))).create_engine_config()


@pytest.mark.parametrize(
    "options",
    [{"model_impl": "transformers"}, {"hf_overrides": {"architectures": ["LlamaForCausalLM"]}}],
)
def test_no_option_runs_the_stock_model_in_its_place(folder, options):
    with pytest.raises(Exception, match="hf_posenc"), engine(folder, **options):
        pass


def python(code, **variables):
    arguments = [sys.executable, "-c", code]
    return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)


def test_a_vllm_without_the_plugin_refuses_the_folder(folder):
    ended = python(f"import vllm; vllm.LLM({str(folder)!r}, **{ENGINE})", VLLM_PLUGINS="")
    assert ended.returncode != 0
    assert "hf_posenc.load" in ended.stderr.splitlines()[-1]


def test_a_stock_model_imports_nothing_but_the_entry(tmp_path):
    saved(tmp_path, method="none")
    ended = python(
        f"import sys, vllm; llm = vllm.LLM({str(tmp_path)!r}, **{ENGINE | {'block_size': 32}});"
        "print(llm.model_config.architecture, *sorted(n for n in sys.modules if 'hf_posenc.' in n))"
    )
    [line] = [line for line in ended.stdout.splitlines() if line.startswith("Llama")]
    entry = ["hf_posenc.errors", "hf_posenc.vllm_plugin", "hf_posenc.vllm_plugin.entry"]
    assert line.split() == ["LlamaForCausalLM", *entry]


@contextlib.contextmanager
def served(folder):
    """Run `vllm serve`. Its flags only keep it small and exact."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --enforce-eager --kv-cache-memory-bytes {2**26}"
    flags += " --gpu-memory-utilization 0.1 --max-num-seqs 4 --dtype float32"
    arguments = [Path(sys.executable).with_name("vllm"), "serve", folder, *flags.split()]
    variables = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(arguments, env=variables) as server:
        try:
            url = f"http://127.0.0.1:{port}/v1"
            deadline = time.monotonic() + 900
            while not answers_at(url):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(1)
            yield url
        finally:
            server.terminate()


def answers_at(url):
    try:
        with urllib.request.urlopen(f"{url}/models"):
            return True
    except OSError:
        return False


def hf_posenc_command(line):
    subprocess.run([sys.executable, "-m", "hf_posenc", *line.split()], check=True)


def test_export_then_vllm_serve_then_eval(tmp_path, monkeypatch):
    import openai

    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "base", method="none")
    hf_posenc_command(f"export base --method auto --max-length {TARGET} --out longer")
    [prompt] = prompts(400)
    with served("longer") as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        [listed] = client.models.list().data
        reply = client.completions.create(
            model=listed.id, prompt=prompt, max_tokens=1, temperature=0, logprobs=0
        )
        questions = "--tasks passkey --lengths 256 --trials 1 --depths 0.1,0.9"
        hf_posenc_command(f"eval longer --endpoint {url} {questions} --out scores")
    assert listed.max_model_len == TARGET
    [reference] = without_vllm(log_probabilities, tmp_path / "longer", torch.float32, [prompt])
    best = reply.choices[0].logprobs.token_logprobs[0]
    assert best == pytest.approx(reference[-1].max(), abs=TOLERANCE)
    with (tmp_path / "scores" / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["length"] for row in rows if row["condition"] == "full"] == ["256", "256"]
    assert all(row["server_prompt_tokens"] == row["prompt_tokens"] != "" for row in rows)
