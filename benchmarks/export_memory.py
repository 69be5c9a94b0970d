"""The peak memory of `hf-posenc export`, on a random model shaped like Llama 3.2 1B.

    python benchmarks/export_memory.py

Each export runs in a process of its own. Its peak resident memory counts the interpreter, the
libraries and mapped files. It needs 8 GB of disk.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
SHAPE |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}


def build(work: Path) -> None:
    """Write the model in bf16, a LoRA adapter on all its linear layers, and a GGUF file."""
    import gguf
    import peft
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    config = transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # Drawing every weight would take longer than the exports.
    noise = (0.02 * torch.randn(2**20 + 8192)).bfloat16()
    for weight in model.parameters():
        for part in weight.data.view(-1).split(2**20):
            part.copy_(noise[torch.randint(8192, ()) :][: len(part)] + (weight.ndim == 1))
    model.save_pretrained(work / "model")
    inner = Tokenizer(models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(work / "model")

    writer = gguf.GGUFWriter(work / "model.gguf", "llama")
    for name, weight in model.named_parameters():
        data = weight.data.view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.add_token_list([str(token) for token in range(config.vocab_size)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()

    model.name_or_path = str(work / "model")
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=0.01)
    model.save_pretrained(work / "adapter")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (builder := multiprocessing.Process(target=build, args=[work])).start()
        builder.join()
        stored = sum(file.stat().st_size for file in work.glob("model/*.safetensors"))
        print(f"The weights take {stored / 2**30:.2f} GiB")
        runs = {"yarn": ["model"], "LoRA and yarn": ["adapter"]}
        runs["GGUF"] = ["model", "--gguf", "model.gguf"]
        for name, words in runs.items():
            command = [sys.executable, "-m", "hf_posenc", "export", *words, "--max-length", "8k"]
            start = time.monotonic()
            process = subprocess.Popen([*command, "--out", "out/result"], cwd=work)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{name} failed")
            peak, seconds = usage.ru_maxrss * 1024, time.monotonic() - start
            print(f"{name}: {peak / 2**30:.2f} GiB, {peak / stored:.2f} times, {seconds:.0f} s")
            shutil.rmtree(work / "out")


if __name__ == "__main__":
    main()
