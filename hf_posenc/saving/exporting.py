"""``export``: a merged checkpoint that needs no plugin, checked before its folder appears."""

import copy
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import settings
from hf_posenc.patching.api import describe, original_config, record_of, restore, saved_scheme
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.patching.window import note_trained_length
from hf_posenc.saving import runtimes
from hf_posenc.saving.approximation import approximate_in_place
from hf_posenc.saving.folders import as_tokenizer

TOLERANCE = 1e-3
_PROBE_TOKENS = 48


def export(
    model: nn.Module, out: checks.PathLike, *, tokenizer: Any = None, approximate: bool = False
) -> dict[str, Any]:
    """Write a checkpoint that stock runtimes load, with any adapter merged in.

    ``out`` is a new or empty folder. The tokenizer is by default the base model's. A scheme that no
    stock runtime has is refused, unless ``approximate`` allows the nearest one; a warning then
    gives the measured difference. The work is done on an fp32 copy on the CPU, so ``model`` stays
    as it was. Returns ``rope_type``, ``max_length``, ``approximation``, ``logit_error`` of stock
    loading, and ``rounding_error``, by which storing merged weights in their dtype moves a logit.
    """
    path = check_export(model, out, checks.flag(approximate, "approximate"))
    source: Any = model
    if getattr(source, "hf_quantizer", None) or any(p.is_meta for p in model.parameters()):
        raise InputError("Export needs every weight in memory and unquantized. Load it so first.")
    if tokenizer is None and not source.name_or_path:
        raise InputError("This model was not loaded by name, so pass its tokenizer too")
    tokenizer = copy.deepcopy(as_tokenizer(source.name_or_path if tokenizer is None else tokenizer))

    dtype = min((p.dtype for p in model.parameters() if p.ndim > 1), key=lambda d: d.itemsize)
    twin, record, difference = _fp32_copy(model), record_of(model), None
    if record is not None and record.needs_plugin:
        difference = approximate_in_place(twin, tokenizer)
    length = find_decoder(twin).config.max_position_embeddings
    error, merged = 0.0, None
    if hasattr(twin, "merge_and_unload"):
        expected = _probe(twin, length)
        twin = twin.merge_and_unload()
        error = _checked(merged := _probe(twin, length), expected, "Merging the adapter")
    elif getattr(twin, "peft_config", None):
        raise InputError("Export takes an adapter as a PeftModel, which hf_posenc.load returns")
    if record is not None:
        tokenizer.model_max_length = length
        if twin.generation_config.max_length == original_config(model).max_position_embeddings:
            twin.generation_config.max_length = length

    path.parent.mkdir(parents=True, exist_ok=True)
    inside = path if path.exists() else path.parent
    with tempfile.TemporaryDirectory(prefix="unfinished-export-", dir=inside) as temporary:
        staged = Path(temporary, "model")
        config = _write(twin, tokenizer, dtype, staged)
        expected = _probe(twin, length)
        del twin
        with settings.quiet():
            stock = AutoModelForCausalLM.from_pretrained(
                staged, dtype=torch.float32, attn_implementation="eager"
            )
        error = max(error, _checked(_probe(stock, length), expected, "Stock loading"))
        del stock
        _publish(staged, path)
    if difference is not None:
        warnings.warn(_APPROXIMATED.format(**difference), stacklevel=2)
    if (saved := saved_scheme(model)) and saved != describe(model):
        warnings.warn(
            f"The weights were saved with {saved.name} for {saved.max_length} tokens, and the "
            "export has another scheme. If they were trained with that one, evaluate the export.",
            stacklevel=2,
        )
    for caution in runtimes.cautions(config):
        warnings.warn(caution, stacklevel=2)
    return {
        "rope_type": runtimes.scaled_settings(config)["rope_type"],
        "max_length": length,
        "logit_error": error,
        "rounding_error": 0.0 if merged is None else float((expected - merged).abs().max()),
        "approximation": difference,
    }


_APPROXIMATED = (
    "The export has {method} in place of {replaced}. On the last {scored_tokens} of {length} "
    "tokens of the built-in text, its perplexity is {perplexity_ratio:.3f} times as high, and its "
    "logits differ by up to {logit_difference:.2g}. Short prompts change too."
)


def check_export(model: nn.Module, folder: checks.PathLike, approximate: bool) -> Path:
    """Refuse a folder or a scheme. The model need not hold its weights."""
    find_decoder(model)
    path, record = checks.writable_folder(folder), record_of(model)
    if held := sorted(file.name for file in path.glob("[!.]*")):
        raise InputError(
            f"{folder} already holds files, such as {held[0]}. Choose a new or empty folder."
        )
    for scheme in (saved_scheme(model), describe(model)):
        if scheme and scheme.replaces_rope:
            raise InputError(
                f"No stock runtime runs this family with {scheme.name}, or with anything near it. "
                "Keep the plugin, with hf_posenc.save and hf_posenc.load."
            )
    if record is not None and record.needs_plugin and not approximate:
        starts = " with start_tokens" * bool(getattr(record.scheme, "start_tokens", 0))
        raise InputError(
            f"No stock runtime has {record.scheme.name}{starts}, which treats some positions "
            "unlike others. Use a static method such as yarn, best after `hf-posenc train`; or "
            "allow the nearest stock scheme with approximate=True; or keep the plugin, with "
            "hf_posenc.save."
        )
    return path


def _fp32_copy(model: nn.Module) -> Any:
    """Copy a model straight to the CPU, with no second copy on its own device."""
    copies = {
        id(weight): nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True), False)
        for weight in model.parameters()
    }
    twin: Any = copy.deepcopy(model, copies)
    remove_hook_from_module(twin, recurse=True)
    scheme, decoder = describe(twin), find_decoder(twin)
    restore(twin, None)
    twin.set_attn_implementation("eager")
    # A cast of the model may have rounded the buffers of this module.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
    restore(twin.to("cpu", torch.float32).eval(), scheme)
    return twin


@torch.no_grad()
def _probe(model: Any, length: int) -> Tensor:
    """Return the logits of a few tokens side by side, and spread over the whole length."""
    count, generator = min(_PROBE_TOKENS, length), torch.Generator().manual_seed(0)
    size = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(size, (1, count), generator=generator)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    spreads = torch.arange(count), torch.linspace(0, length - 1, count).long()
    return torch.cat([model(**inputs, position_ids=spread[None]).logits for spread in spreads])


def _checked(found: Tensor, expected: Tensor, step: str) -> float:
    if not (error := float((found - expected).abs().max())) <= TOLERANCE:
        raise InputError(f"{step} changes the logits by {error:.2g}, so nothing was exported")
    return error


def _write(model: Any, tokenizer: Any, dtype: torch.dtype, folder: Path) -> dict[str, Any]:
    """Save a new base model, and leave its weights in fp32 as the file has rounded them."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    with settings.quiet():
        model.save_pretrained(folder)
    for weight in model.parameters():
        weight.data = weight.data.float()
    tokenizer.save_pretrained(folder)
    whole = checks.json_object(folder / "config.json")
    config: dict[str, Any] = whole.get("text_config", whole)
    if config.pop(settings.RECORD, None):
        note_trained_length(config)
    runtimes.add_older_layout(config)
    (folder / "config.json").write_text(json.dumps(whole, indent=2, sort_keys=True) + "\n", "utf-8")
    return config


def _publish(staged: Path, path: Path) -> None:
    if not path.exists():
        staged.rename(path)
        return
    # Nothing loads the folder until its config is there.
    for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
        file.rename(path / file.name)
