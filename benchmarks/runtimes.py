"""The perplexity of exports past the original window, in runtimes that have no plugin.

    pip install --target OLD transformers==4.57.6
    python benchmarks/runtimes.py families --llama-cpp SOURCE
    python benchmarks/runtimes.py model --llama-cpp SOURCE --transformers-4 OLD

SOURCE is a checkout of llama.cpp, for its converter, and llama-perplexity must be on the path.
`families` tries each static method on a tiny random model of each family, by the converter alone
and by `export --gguf`. It fails if a way that `export` offers is inexact. `model` runs a real one.
As llama.cpp does, every side scores the second half of the tokens.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import hf_posenc
from hf_posenc.data import text
from hf_posenc.saving.folders import load_outline, load_tokenizer
from hf_posenc.saving.llama_cpp import FAMILIES

TOLERANCE = 1e-3
WINDOW, TINY_LENGTH = 256, 512
TINY_METHODS = {
    "linear": ("linear", {}),
    "ntk": ("ntk", {}),
    "yarn": ("yarn", {}),
    "yarn, attention_factor": ("yarn", {"attention_factor": 1.3}),
    "yarn, beta_fast": ("yarn", {"beta_fast": 4}),
    "llama3": ("llama3", {}),
    "ntk-by-parts": ("ntk-by-parts", {}),
    "longrope": ("longrope", {"long_factor": [1, 1.2, 1.5, 2, 3, 3.5, 4, 4.5]}),
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = {"sliding_window": 64, "query_pre_attn_scalar": 16}
TINY_CHANGES: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {"original_max_position_embeddings": WINDOW},
    "cohere": {"logit_scale": 0.8},
    "gpt_neox": {"rotary_pct": 1.0},
}
STOCK = """
import sys, torch, transformers
folder, words, length = sys.argv[1], open(sys.argv[2]).read(), int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder).encode(words)[:length])
kept = length // 2
with torch.no_grad():
    logits = model(ids[None], logits_to_keep=kept).logits[0, :-1]
print("PPL =", float(torch.nn.functional.cross_entropy(logits, ids[1 - kept :]).exp()))
"""


def printed_perplexity(*command: object, **environment: str) -> float:
    # llama.cpp logs from a thread, and a quick run may end before its last lines are out.
    for _ in range(5):
        done = subprocess.run(
            [*map(str, command)],
            capture_output=True,
            errors="replace",
            env=os.environ | environment,
        )
        if found := re.search(r"PPL = ([0-9.]+)", done.stdout + done.stderr):
            return float(found[1])
        if done.returncode:
            break
    raise RuntimeError(f"exit code {done.returncode}: {done.stderr[-2000:]}")


def in_llama_cpp(gguf: Path, words: Path, length: int) -> float:
    exact = (
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
        "--no-warmup",
        "-t",
        torch.get_num_threads(),
    )
    flags = ("-m", gguf, "-f", words, "-c", length, "-b", length, "--chunks", 1, *exact)
    return printed_perplexity("llama-perplexity", *flags)


@torch.no_grad()
def in_plugin(model: Any, ids: list[int], length: int) -> float:
    tokens, kept = torch.tensor(ids[:length]), length // 2
    logits = model(tokens[None], logits_to_keep=kept).logits[0, :-1]
    return float(torch.nn.functional.cross_entropy(logits, tokens[1 - kept :]).exp())


def plain_words(count: int) -> str:
    """Return text that every runtime's tokenizer splits alike."""
    return " ".join(re.findall("[A-Za-z]+[.,]?", text.built_in()[0])[:count])


def byte_names() -> list[str]:
    # llama.cpp looks the four special tokens up for Phi-3.
    return [
        "<|endoftext|>",
        "<s>",
        "</s>",
        "<unk>",
        "~~",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
    ]


def convert(source: str, folder: Path, out: Path, tiny: bool) -> None:
    """Run llama.cpp's converter. It brings a `gguf` of its own, so it needs its own process."""
    sys.path[:0] = [] if source in sys.path else [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    logging.disable()
    name = conversion.ModelBase.load_hparams(folder, False)["architectures"][0]
    converter = conversion.get_model_class(name)(folder, gguf.LlamaFileType.ALL_F32, out)

    def set_vocab() -> None:
        writer = converter.gguf_writer
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(byte_names())
        writer.add_token_merges(["~ ~"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        writer.add_add_bos_token(False)

    if tiny:
        # It knows tokenizers only by a list of published ones.
        converter.set_vocab = set_vocab
    if folder.name == "gpt_neox":
        # It fails on every config that transformers 5 has read. The unpatched file is still needed.
        converter.hparams["rotary_pct"] = 1.0
    with contextlib.redirect_stderr(io.StringIO()):
        converter.write()


def tiny_model(family: str, **changes: Any) -> Any:
    shape = {"vocab_size": len(byte_names()), "hidden_size": 64, "intermediate_size": 64}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    shape |= {"head_dim": 16, "max_position_embeddings": WINDOW, "pad_token_id": 0}
    changes = {"initializer_range": 0.2} | TINY_CHANGES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **shape | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def families(args: argparse.Namespace, converter: ProcessPoolExecutor, work: Path) -> bool:
    inner = Tokenizer(models.BPE({name: n for n, name in enumerate(byte_names())}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    (words := work / "words").write_text(plain_words(TINY_LENGTH))
    ids, as_said = tokenizer.encode(words.read_text()), True

    def converted(model: Any, folder: Path) -> Path:
        hf_posenc.export(model, folder, tokenizer=tokenizer)
        converter.submit(convert, args.llama_cpp, folder, folder / "m.gguf", True).result()
        return folder / "m.gguf"

    llama_3_1 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    llama_3_1 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rows = {family: (family, {}) for family in FAMILIES}
    rows["llama-3.1"] = "llama", {"rope_parameters": llama_3_1}
    print("family | method | against no patch | converter alone | --gguf")
    for row in args.families.split(",") if args.families else rows:
        model = tiny_model(rows[row][0], **rows[row][1])
        plain, unpatched = converted(model, work / row), in_plugin(model, ids, TINY_LENGTH)
        for label, (method, options) in TINY_METHODS.items():
            hf_posenc.patch(model, method, factor=4, **options)
            ours, folder = in_plugin(model, ids, TINY_LENGTH), work / f"{row} {label}"
            file, alone = folder / "m.gguf", float("nan")
            # The converter or llama.cpp may stop with an error.
            with contextlib.suppress(KeyError, RuntimeError, ValueError):
                alone = in_llama_cpp(converted(model, folder), words, TINY_LENGTH) / ours - 1
            card = (folder / "README.md").read_text()
            said_kept = "llama-server" in card and "--gguf" not in card
            # Where the card has a way to mend the converter's file, that way is taken.
            mends = "--gguf" in card and "The converter stops" not in card
            own, source = (load_outline(folder), file) if mends else (model, plain)
            try:
                hf_posenc.export(own, folder / "ours.gguf", gguf=source)
                by_us = in_llama_cpp(folder / "ours.gguf", words, TINY_LENGTH) / ours - 1
            except ValueError:
                by_us = None
            holds = (abs(alone) <= TOLERANCE or not said_kept) and abs(by_us or 0) <= TOLERANCE
            holds &= (by_us is None) == ("llama-server" not in card)
            as_said &= holds
            cells = [f"{unpatched / ours - 1:+.2%}", f"{alone:+.3%}"]
            cells.append("refused" if by_us is None else f"{by_us:+.3%}")
            print(row, label, *cells, *["NOT AS SAID"] * (not holds), sep=" | ", flush=True)
    return as_said


def real_model(args: argparse.Namespace, converter: ProcessPoolExecutor, work: Path) -> bool:
    model, tokenizer = hf_posenc.load(args.model, dtype=torch.float32), load_tokenizer(args.model)
    length = model.config.max_position_embeddings * 5 // 4
    (words := work / "words").write_text(plain_words(3 * length))
    ids, agree = tokenizer.encode(words.read_text(), verbose=False), True
    hf_posenc.export(model, work / "plain")
    converter.submit(convert, args.llama_cpp, work / "plain", work / "plain.gguf", False).result()
    for method in args.methods.split(","):
        size = {"factors": args.factors} if method == "longrope" else {"factor": 4}
        found = {"ours": in_plugin(hf_posenc.patch(model, method, **size), ids, length)}
        hf_posenc.export(model, work / f"{method}.gguf", gguf=work / "plain.gguf")
        found["llama.cpp"] = in_llama_cpp(work / f"{method}.gguf", words, length)
        if args.transformers_4:
            hf_posenc.export(model, work / method)
            stock = (sys.executable, "-c", STOCK, work / method, words, length)
            found["transformers 4"] = printed_perplexity(*stock, PYTHONPATH=args.transformers_4)
        agree &= all(abs(value / found["ours"] - 1) <= TOLERANCE for value in found.values())
        print(
            f"{method:13}", *(f"{name} {value:.3f} " for name, value in found.items()), flush=True
        )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["families", "model"])
    parser.add_argument("--llama-cpp", required=True, help="a checkout of llama.cpp")
    parser.add_argument("--families", help="model types, by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--factors", default="benchmarks/results/smollm-135m-8k-factors.json")
    parser.add_argument("--methods", default="yarn,longrope")
    parser.add_argument("--transformers-4", help="a folder that holds transformers 4")
    args = parser.parse_args()

    warnings.simplefilter("ignore", UserWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    converter = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with converter, tempfile.TemporaryDirectory() as work:
        run = families if args.what == "families" else real_model
        sys.exit(not run(args, converter, Path(work)))


if __name__ == "__main__":
    main()
