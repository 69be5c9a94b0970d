"""A recipe for a tiny model, and short ways to run it."""

import json
from pathlib import Path

import tiny

import hf_posenc

IDS = tiny.tokens(100)


def tiny_recipe(folder):
    tiny.model(tie_word_embeddings=True).save_pretrained(folder)
    tiny.tokenizer(model_max_length=32).save_pretrained(folder)
    (text := folder / "text.txt").write_text(Path(json.__file__).read_text())
    trainer = {"max_steps": 4, "learning_rate": 0.003, "save_steps": 2}
    return {
        "model": str(folder),
        "max_length": 128,
        "data": {"sources": str(text)},
        "trainer": trainer,
    }


def run(recipe, out, overrides=None, dtype="fp32"):
    return hf_posenc.train(recipe, overrides or {}, out=out, dtype=dtype, device="cpu")


def logits(folder):
    return tiny.logits(hf_posenc.load(folder), IDS)
