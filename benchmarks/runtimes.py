"""The perplexity of exports past the native window, in runtimes that have no plugin.

    pip install --target OLD transformers==4.57.6
    python benchmarks/runtimes.py --transformers-4 OLD --converter convert_hf_to_gguf.py

With --converter, llama.cpp's llama-perplexity must be on the path, and sentencepiece installed. As
llama.cpp does, every side scores the second half of the tokens.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import hf_posenc
from hf_posenc.data import text
from hf_posenc.saving.folders import load_tokenizer

STOCK = """
import sys, torch, transformers
folder, file, length = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
ids, kept = torch.load(file), length // 2
with torch.no_grad():
    logits = model(ids[None], logits_to_keep=kept).logits[0, :-1]
print("PPL =", float(torch.nn.functional.cross_entropy(logits, ids[1 - kept :]).exp()))
"""


def perplexity(*command: object, **environment: str) -> float:
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, env=os.environ | environment
    )
    if not (found := re.search(r"PPL = ([0-9.]+)", done.stdout + done.stderr)):
        raise RuntimeError(done.stderr[-2000:])
    return float(found[1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--methods", default="linear,ntk,ntk-by-parts,yarn,llama3,longrope")
    parser.add_argument("--transformers-4", help="a folder that holds transformers 4")
    parser.add_argument("--converter", help="llama.cpp's convert_hf_to_gguf.py")
    args = parser.parse_args()

    warnings.simplefilter("ignore", UserWarning)
    model, tokenizer = hf_posenc.load(args.model, dtype=torch.float32), load_tokenizer(args.model)
    length = model.config.max_position_embeddings * 5 // 4
    # Plain words, which every runtime's tokenizer splits alike.
    words = " ".join(re.findall("[A-Za-z]+[.,]?", text.built_in()[0])[: 3 * length])
    ids, kept = torch.tensor(tokenizer.encode(words, verbose=False)[:length]), length // 2
    for method in args.methods.split(","):
        hf_posenc.patch(model, method, factor=4)
        logits = model(ids[None], logits_to_keep=kept).logits[0, :-1]
        found = {"ours": float(torch.nn.functional.cross_entropy(logits, ids[1 - kept :]).exp())}
        with tempfile.TemporaryDirectory() as temporary:
            folder, file, gguf = (Path(temporary, name) for name in ("model", "text", "m.gguf"))
            hf_posenc.export(model, folder)
            torch.save(ids, file)
            stock = (sys.executable, "-c", STOCK, folder, file, length)
            found["transformers 5"] = perplexity(*stock)
            if args.transformers_4:
                found["transformers 4"] = perplexity(*stock, PYTHONPATH=args.transformers_4)
            if args.converter:
                convert = [sys.executable, args.converter, folder, "--outfile", gguf]
                subprocess.run([*convert, "--outtype", "f32"], check=True, capture_output=True)
                file.write_text(words)
                flags = ("-m", gguf, "-f", file, "-c", length, "--chunks", 1)
                found["llama.cpp"] = perplexity("llama-perplexity", *flags)
        print(
            f"{method:13}", *(f"{name} {value:.3f} " for name, value in found.items()), flush=True
        )


if __name__ == "__main__":
    main()
