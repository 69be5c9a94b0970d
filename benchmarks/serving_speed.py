"""`hf-posenc serve` through the openai client, with eight clients at once.

    python benchmarks/serving_speed.py

The eight prompts lie just past the window. Their answers are set beside those of `generate`, and
their tokens a second beside the same requests in turn. Each round starts with a word of its own,
so that no round finds another's prefixes in the server's cache.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import torch

import hf_posenc
from hf_posenc.data import text
from hf_posenc.saving.folders import load_tokenizer

CLIENTS, PROMPT_TOKENS = 8, 2080


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=256, help="of each answer")
    args = parser.parse_args()

    model = hf_posenc.patch(hf_posenc.load(args.model, dtype=args.dtype), max_length=8192)
    tokenizer = load_tokenizer(args.model)
    ids = tokenizer.encode("\n\n".join(text.built_in()), verbose=False)
    passages = [tokenizer.decode(ids[n * 3000 :][:PROMPT_TOKENS]) for n in range(CLIENTS)]
    with tempfile.TemporaryDirectory() as folder:
        hf_posenc.save(model, folder)
        command = [sys.executable, "-m", "hf_posenc", "serve", folder, "--port", "0"]
        command += ["--dtype", args.dtype]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(m[0] for line in server.stdout if (m := re.search(r"http\S+", line)))
                client = openai.OpenAI(base_url=url, api_key="none", timeout=3600)
                answers = measure(client, passages, args.tokens)
            finally:
                server.terminate()
    same = 0
    for passage, answer in zip(passages, answers, strict=True):
        prompt = torch.tensor([tokenizer.encode(f"Together\n{passage}")])
        written = model.generate(prompt, max_new_tokens=args.tokens)[0, prompt.shape[1] :]
        same += tokenizer.decode(written, skip_special_tokens=True) == answer
    print(f"{same} of {CLIENTS} answers are those of generate")


def measure(client: openai.OpenAI, passages: list[str], tokens: int) -> list[str]:
    def complete(prompt: str):
        return client.completions.create(model="", prompt=prompt, max_tokens=tokens, temperature=0)

    rates = {}
    for name, workers in (("Alone", 1), ("Together", CLIENTS)):
        start = time.perf_counter()
        with ThreadPoolExecutor(workers) as pool:
            replies = list(pool.map(complete, [f"{name}\n{passage}" for passage in passages]))
        rates[name] = sum(x.usage.completion_tokens for x in replies) / (
            time.perf_counter() - start
        )
    print(f"Tokens a second: {rates}, {rates['Together'] / rates['Alone']:.2f}x", flush=True)
    return [reply.choices[0].text for reply in replies]


if __name__ == "__main__":
    main()
