"""``generate_batch`` and its paged cache give the tokens and the probabilities of ``generate``."""

import random

import pytest
import tiny
import torch
import transformers
from largest import LargestTensor
from transformers import ContinuousBatchingConfig, GenerationConfig

import hf_posenc
from hf_posenc.attention.stores import KeyStore

OLD = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
newest = pytest.mark.skipif(OLD, reason="refused on this release of transformers")
NEW_TOKENS = 6
# Inside the window, crossing it, crossing the edge of a band, and far out.
PROMPTS = [tiny.tokens(n, seed=n)[0].tolist() for n in (1, 9, 29, 33, 61, 70, 118)]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """transformers collects garbage after each batch, which takes longer than the batch."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def settings(**changes):
    usual = {"page_size": 8, "num_blocks": 128, "max_batch_tokens": 50, "return_logprobs": True}
    return ContinuousBatchingConfig(**usual | changes)


def check(model, prompts=PROMPTS, new=NEW_TOKENS, copies=1, persistent=False, **changes):
    greedy = GenerationConfig(max_new_tokens=new, eos_token_id=-1)
    greedy.num_return_sequences = copies
    found = model.generate_batch(
        prompts, greedy, settings(**changes), persistent_manager=persistent
    )
    assert [output.error for output in found.values()] == [None] * len(prompts) * copies
    for n, output in enumerate(found.values()):
        ids = torch.tensor([prompts[n // copies]])
        wanted = model.generate(
            ids, max_new_tokens=new, output_logits=True, return_dict_in_generate=True
        )
        assert output.generated_tokens == wanted.sequences[0, ids.shape[1] :].tolist()
        logprobs = torch.cat(wanted.logits).log_softmax(-1).max(-1).values
        assert tiny.gap(torch.tensor(output.logprobs), logprobs) < 2e-4


@newest
@pytest.mark.parametrize(
    "method", ["auto", "banded", "sparse", "rerope", "dca", "dynamic-ntk", "alibi"]
)
def test_each_kind_of_method(method):
    check(tiny.extended(method))


@newest
@pytest.mark.parametrize("method", ["dynamic-yarn", "t5", "sinusoidal"])
def test_whole_prompts_in_one_batch(method):
    check(tiny.extended(method), max_batch_tokens=512)


@newest
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "phi3", "smollm3", "cohere"])
def test_families_with_sliding_layers_caps_and_partial_rotation(family):
    check(tiny.extended("sparse", family), PROMPTS[2::2])


@newest
def test_a_sliding_window_that_is_longer_than_the_window():
    with pytest.warns(UserWarning, match="sees only the last 48"):
        model = tiny.extended("sparse", "mistral", sliding_window=48)
    check(model, PROMPTS[2::2])


@newest
@pytest.mark.parametrize("seed", range(3))
def test_any_pages_and_chunks(seed):
    draw = random.Random(seed)
    prompts = [tiny.tokens(draw.randint(1, 120), seed=n)[0].tolist() for n in range(5)]
    shape = {"page_size": draw.choice([4, 7, 64]), "max_batch_tokens": draw.randint(9, 90)}
    check(tiny.extended("sparse"), prompts, num_blocks=256, **shape)


@newest
def test_shared_prefixes_forks_and_a_cache_too_small_for_all():
    model, start = tiny.extended("sparse"), PROMPTS[-2]
    check(model, [start + tail for tail in PROMPTS[:3]], copies=2)
    check(model, PROMPTS[2:5], new=30, num_blocks=18, safety_margin=0)


@newest
def test_a_persistent_manager_does_not_outlive_its_scheme():
    model = tiny.model()
    check(model, PROMPTS[3:5], persistent=True)
    check(hf_posenc.patch(model, "rerope", factor=4), PROMPTS[3:5], persistent=True)
    check(hf_posenc.patch(model, "dca", factor=4), PROMPTS[3:5], persistent=True)
    check(hf_posenc.unpatch(model), PROMPTS[3:5])


@newest
def test_the_kernel_reads_the_pages_in_place(kernel_on_cpu, monkeypatch):
    gathered, gather = [], KeyStore._gather
    monkeypatch.setattr(
        KeyStore, "_gather", lambda *x: gathered.append(len(kernel_on_cpu)) or gather(*x)
    )
    check(tiny.extended("sparse", "gemma3_text"), PROMPTS[3:5], new=3)
    # The last steps, in which every request decodes, gather nothing.
    assert max(gathered) <= len(kernel_on_cpu) - 2 * 2 * 2 - 2


@newest
def test_a_long_prompt_makes_no_square_tensor():
    length, largest = 4096, LargestTensor()
    model = tiny.extended("sparse", max_position_embeddings=1024, hidden_size=32)
    hooks = model.register_forward_pre_hook, model.register_forward_hook
    hooks[0](lambda *_: largest.__enter__() and None)
    hooks[1](lambda *_: largest.__exit__(None, None, None))
    config = settings(page_size=256, num_blocks=17, max_batch_tokens=length)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        manager.add_request(tiny.tokens(length - 2)[0].tolist(), max_new_tokens=2)
        assert len(manager.get_result(timeout=60).generated_tokens) == 2
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
    assert 0 < largest.size < length**2 // 4


@newest
@pytest.mark.parametrize("option", [{"use_cuda_graph": True}, {"default_compile_level": 1}])
def test_fixed_shapes_are_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        tiny.extended("auto").generate_batch(PROMPTS, None, settings(**option))


def test_an_older_transformers_is_refused_with_the_command(monkeypatch):
    if not OLD:
        monkeypatch.setattr("hf_posenc.hf.paged.transformers.__version__", "5.17.0")
    with pytest.raises(ValueError, match=r"5\.17\.0: pip install 'transformers>=5\.27'"):
        tiny.extended("auto").generate_batch(PROMPTS)
