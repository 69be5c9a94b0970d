"""``export``: a checkpoint that needs no plugin, checked before its folder appears."""

import warnings
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError
from torch import nn

from hf_posenc import checks, staging
from hf_posenc.errors import InputError
from hf_posenc.patching.api import (
    describe,
    original_config,
    record_of,
    saved_scheme,
)
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.saving import export_check, export_configs, gguf_files, runtimes, tokenizer_files
from hf_posenc.saving.approximation import approximate_in_place
from hf_posenc.saving.merging import Weight, base_model, merged_weights
from hf_posenc.saving.shards import ShardWriter
from hf_posenc.saving.sources import sources_of

_LICENCES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_APPROXIMATED = (
    "The export has {method} in place of {replaced}. On the last {scored_tokens} of {length} "
    "tokens of the built-in text, its perplexity is {perplexity_ratio:.3f} times as high, and its "
    "logits differ by up to {logit_difference:.2g}. Short prompts change too."
)


class ExportReport(TypedDict):
    """What ``export`` wrote and measured.

    Attributes:
        rope_type: The ``rope_type`` of the config, or the form that a GGUF file got.
        max_length: The context length.
        logit_error: The largest difference between stock transformers' fp32 logits and ours.
            None for a GGUF file, which is not run.
        rounding_error: By how much more storing merged weights in their dtype moves a logit.
        approximation: The scheme that replaced ours, and the measured difference, if there is one.
    """

    rope_type: str
    max_length: int
    logit_error: float | None
    rounding_error: float
    approximation: dict[str, Any] | None


def export(
    model: nn.Module,
    out: checks.PathLike,
    *,
    tokenizer: Any = None,
    approximate: bool = False,
    gguf: checks.PathLike | None = None,
) -> ExportReport:
    """Write a checkpoint that stock runtimes load, with any adapter merged in.

    The export is the files of the model's source, changed where the model differs from them. It
    takes little memory besides the model, which stays as it was.

    Args:
        model: A transformers model or a ``PeftModel``, patched or not.
        out: A new or empty folder. With ``gguf``, a new file.
        tokenizer: A tokenizer, or the name of a model that has it. By default the model's own.
        approximate: Whether a scheme that no stock runtime has may give way to the nearest one. A
            warning then gives the measured difference.
        gguf: A GGUF file of this model. ``out`` is then a copy of it, with the model's rope
            settings and the file's own weights.

    Returns:
        What was written, and how exact it is.

    Raises:
        ValueError: If ``out`` is taken, no stock runtime has the scheme, stock transformers gives
            other logits, or the GGUF file does not fit. Nothing is written then.
    """
    checks.flag(approximate, "approximate")
    if gguf is None:
        report = _export_folder(model, check_export(model, out, approximate), tokenizer)
    elif approximate or tokenizer is not None:
        raise InputError("A GGUF file keeps its tokenizer, and takes no approximate=True")
    else:
        _check_scheme(model, approximate=False, may_approximate=False)
        form, length = gguf_files.write_copy(model, Path(gguf).expanduser(), Path(out).expanduser())
        report = ExportReport(
            rope_type=form,
            max_length=length,
            logit_error=None,
            rounding_error=0,
            approximation=None,
        )
    if (saved := saved_scheme(model)) and saved != describe(model):
        warnings.warn(
            f"The weights were saved with {saved.name} for {saved.max_length} tokens, and the "
            "export has another scheme. If they were trained with that one, evaluate the export.",
            stacklevel=2,
        )
    return report


def check_export(model: nn.Module, folder: checks.PathLike, approximate: bool) -> Path:
    """Refuse a folder or a scheme, or return the folder. The model need not hold its weights."""
    find_decoder(model)
    path = staging.check_empty(folder)
    _check_scheme(model, approximate)
    return path


def _check_scheme(model: nn.Module, approximate: bool, may_approximate: bool = True) -> None:
    for scheme in (saved_scheme(model), describe(model)):
        if scheme and scheme.replaces_rope:
            raise InputError(
                f"No stock runtime runs this family with {scheme.name}, or with anything near it. "
                "Keep the plugin, with hf_posenc.save and hf_posenc.load."
            )
    if (record := record_of(model)) is None or not record.needs_plugin:
        return
    starts = " with start_tokens" * bool(getattr(record.scheme, "start_tokens", 0))
    if record.scheme.is_static and not starts:
        raise InputError(
            f"No rope settings of this family give {record.scheme.name} in stock transformers. "
            "Try the method linear, or keep the plugin, with hf_posenc.save."
        )
    if not approximate:
        nearest = "or allow the nearest stock scheme with approximate=True; " * may_approximate
        raise InputError(
            f"No stock runtime has {record.scheme.name}{starts}, which treats some positions "
            f"unlike others. Use a static method such as yarn, best after `hf-posenc train`; "
            f"{nearest}or keep the plugin, with hf_posenc.save."
        )


def _export_folder(model: Any, path: Path, tokenizer: Any) -> ExportReport:
    if getattr(model, "hf_quantizer", None) or any(p.is_meta for p in model.parameters()):
        raise InputError("Export needs every weight in memory and unquantized. Load it so first.")
    sources, weights = sources_of(model), merged_weights(model)
    source = next((s for s in sources[:1] if s.file("config.json")), None)
    if tokenizer is None:
        tokenizer = tokenizer_files.of_sources(sources)
    tokenizer = tokenizer_files.as_tokenizer(tokenizer)
    dtype = min((p.dtype for p in model.parameters() if p.ndim > 1), key=lambda d: d.itemsize)

    with staging.staged_folder(path, must_be_empty=True) as folder:
        view, record, difference = export_check.fp32_view(model), record_of(model), None
        if record is not None and record.needs_plugin:
            difference = approximate_in_place(view, tokenizer)
            _check_scheme(view, approximate=False)
        base, length = base_model(view), find_decoder(view).config.max_position_embeddings
        base.config.dtype = dtype
        writer = ShardWriter(base_model(model), weights, _tied_names(base, weights), dtype)
        try:
            if not (is_copy := source is not None and writer.update_copy(source, folder)):
                writer.write_anew(folder)
        except SafetensorError as error:
            raise OSError(f"Cannot write to {path}: {error}") from error
        config = export_configs.write_config(base, source, is_copy, folder)
        if base.can_generate():
            if base.generation_config.max_length == original_config(model).max_position_embeddings:
                base.generation_config.max_length = length
            export_configs.write_generation_config(base.generation_config, source, folder)
        tokenizer_files.write(tokenizer, sources, folder)
        if record is not None:
            tokenizer_files.set_length(folder, length)
        if source is not None:
            tokenizer_files.copy(source, (*tokenizer_files.PROCESSOR_PATTERNS, *_LICENCES), folder)
        logit_error, rounding = export_check.compare(view, weights, folder, writer.rounded)
        target = runtimes.Target.of(view, config)
        card = runtimes.card(target, describe(view), source, path.absolute().name)
        (folder / "README.md").write_text(card, "utf-8")

    if difference is not None:
        warnings.warn(_APPROXIMATED.format(**difference), stacklevel=3)
    for caution in runtimes.cautions(target, str(path)):
        warnings.warn(caution, stacklevel=3)
    return {
        "rope_type": target.rope["rope_type"],
        "max_length": length,
        "logit_error": logit_error,
        "rounding_error": rounding,
        "approximation": difference,
    }


def _tied_names(model: Any, weights: dict[str, Weight]) -> set[str]:
    """Return the weights that repeat another. If an adapter unties any, change the config."""
    sources = model.get_expanded_tied_weights_keys(all_submodels=True)

    def same(a: Weight, b: Weight) -> bool:
        shared = a.own is b.own and a.merge is b.merge is None
        return shared or torch.equal(a.value().cpu().float(), b.value().cpu().float())

    pairs = {name: other for name, other in sources.items() if {name, other} <= weights.keys()}
    if all(same(weights[name], weights[other]) for name, other in pairs.items()):
        return set(pairs)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return set()
