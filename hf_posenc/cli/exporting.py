"""``hf-posenc export``."""

from pathlib import Path
from typing import Annotated

from typer import Option

import hf_posenc
from hf_posenc.cli import flags, printing
from hf_posenc.errors import InputError


def export(
    model: flags.Model,
    out: Annotated[Path, Option(help="A new or empty folder. With --gguf, a new file.")],
    method: Annotated[
        str | None,
        Option(
            help="A static method, as in yarn:beta_fast=16.",
            show_default="the model's own, else yarn",
        ),
    ] = None,
    max_length: flags.MaxLength = None,
    original_length: flags.OriginalLength = None,
    approximate: Annotated[
        bool, Option("--approximate", help="Write the nearest scheme that stock runtimes have.")
    ] = False,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16.", show_default="the checkpoint's")
    ] = None,
    gguf: Annotated[
        Path | None, Option(help="A GGUF file of this model, to copy with the scheme written in.")
    ] = None,
) -> None:
    """Write a merged checkpoint, or a GGUF file, that needs no plugin."""
    from hf_posenc.runs.devices import Placement
    from hf_posenc.saving.export_check import TOLERANCE
    from hf_posenc.saving.exporting import check_export
    from hf_posenc.saving.folders import load_outline, load_tokenizer
    from hf_posenc.schemes.specs import scheme_to_export

    stored = "auto" if (dtype or "auto").lower() == "auto" else Placement.choose("cpu", dtype).dtype
    if gguf is not None and stored != "auto":
        raise InputError("A GGUF file keeps its weights, so it takes no `dtype`")
    outline = load_outline(model)
    scheme = scheme_to_export(hf_posenc.describe(outline), method, max_length, original_length)
    hf_posenc.patch(outline, scheme or "none")
    if gguf is not None:
        found = hf_posenc.export(outline, out, approximate=approximate, gguf=gguf)
        length = found["max_length"]
        printing.say(
            f"Wrote {out}: {found['rope_type']}, {length:,} tokens. Give llama.cpp -c {length}, "
            f"and Ollama PARAMETER num_ctx {length}."
        )
        return
    check_export(outline, out, approximate)
    tokenizer = load_tokenizer(model)
    loaded = hf_posenc.patch(hf_posenc.load(model, dtype=stored), scheme or "none")
    found = hf_posenc.export(loaded, out, tokenizer=tokenizer, approximate=approximate)
    printing.say(
        f"Wrote {out}: rope type {found['rope_type']}, {found['max_length']:,} tokens. In stock "
        f"transformers its fp32 logits are within {found['logit_error']:.0e} of ours. Its "
        "README.md has the command for each runtime."
    )
    if found["rounding_error"] > TOLERANCE:
        printing.say(
            f"Besides, rounding the merged weights moves them by up to "
            f"{found['rounding_error']:.2g}. --dtype float32 avoids that."
        )
