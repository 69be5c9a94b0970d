"""Save and load full models and adapters, each with its scheme."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, extract_commit_hash, find_adapter_config_file

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import settings
from hf_posenc.patching.api import original_config, restore
from hf_posenc.saving import encoding_weights, sidecar

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_ROPE_KEYWORDS = {
    "config",
    "max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
}


def save(model: nn.Module, folder: checks.PathLike) -> None:
    """Write a full model, or the adapter of a peft model, with the scheme in force.

    Like ``save_pretrained``, this replaces an earlier save of the same kind in ``folder``.
    """
    if not hasattr(model, "save_pretrained"):
        raise InputError(f"Expected a loaded transformers model; got {type(model).__name__}")
    path, adapter = Path(folder).expanduser(), bool(getattr(model, "peft_config", None))
    if (path / ("config.json" if adapter else "adapter_config.json")).exists():
        held = "a full model" if adapter else "an adapter"
        raise InputError(f"{folder} holds {held}, and the two cannot share a folder")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}") from error
    with settings.quiet():
        model.save_pretrained(path)  # type: ignore[operator]
    if adapter:
        sidecar.write(model, path)


def load(name: checks.PathLike, /, **keywords: Any) -> Any:
    """Load a hub id, a model folder or an adapter folder, with the scheme it was saved with.

    The keywords, such as ``dtype`` and ``device_map``, go to ``from_pretrained``.
    """
    with _explained(name) as source:
        model = _load(source, keywords, AutoModelForCausalLM.from_pretrained)
        if _base_of(source, keywords) is None:
            return model
        from peft import PeftModel

        return PeftModel.from_pretrained(model, source, **_hub(keywords))


def load_outline(name: checks.PathLike) -> Any:
    """Return what ``load`` would, but from the config alone: no weights, and no adapter."""
    with _explained(name) as source:
        return _load(source, {}, _outline)


def load_tokenizer(name: checks.PathLike) -> Any:
    """Load a model's tokenizer. An adapter that has none uses that of its base."""
    with _explained(name, "the tokenizer of ") as source:
        base = _base_of(source, {})
        if base is not None and _optional_file(source, "tokenizer_config.json", {}) is None:
            return load_tokenizer(base)
        with settings.quiet():
            tokenizer = AutoTokenizer.from_pretrained(source)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError("it has no tokenizer files. Add them with tokenizer.save_pretrained.")
        return tokenizer


def as_tokenizer(given: Any) -> Any:
    """Return a tokenizer that was given loaded, or by name."""
    if isinstance(given, str | os.PathLike):
        return load_tokenizer(given)
    if not hasattr(given, "encode"):
        raise InputError(f"Expected a tokenizer; got {type(given).__name__}")
    return given


def hub_commit(name: str) -> str | None:
    """Return the commit that the hub id was last loaded from, or None for a folder."""
    path = _optional_file(name, "config.json", {"local_files_only": True})
    commit: str | None = extract_commit_hash(path, None)
    return commit


@contextlib.contextmanager
def _explained(name: Any, what: str = "") -> Iterator[str]:
    """Yield the name as transformers takes it, and make its many errors one ``ValueError``."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise InputError(f"Expected a hub id or a folder; got {name!r}")
    source = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
    if Path(source).is_file():
        raise InputError(f"{name} is a file. Give the folder that holds the model.")
    if source.startswith((".", os.sep)) and not Path(source).exists():
        raise InputError(f"There is no folder {name}")
    try:
        yield source
    except (ImportError, OSError, SafetensorError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        if isinstance(error, OSError) and not Path(source).exists():
            # Offline or behind a mirror, a mistyped name is reported as a failed connection.
            cause += " Check the name: no folder has it, so it was taken as a hub id."
        raise InputError(f"Cannot load {what}{name}: {cause}") from error


def _hub(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key in _HUB_KEYWORDS}


def _optional_file(source: str, name: str, keywords: dict[str, Any]) -> str | None:
    path: str | None = cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **_hub(keywords),
    )
    return path


def _base_of(source: str, keywords: dict[str, Any]) -> str | None:
    """Return an adapter's base model, or None for a full model."""
    if (path := find_adapter_config_file(source, **_hub(keywords))) is None:
        return None
    if not (base := checks.json_object(path).get("base_model_name_or_path")):
        raise InputError("its adapter_config.json does not name a base_model_name_or_path")
    return str(base)


def _load(source: str, keywords: dict[str, Any], build: Callable[..., Any]) -> Any:
    """Return the model, or an adapter's base, under the scheme that ``source`` stores."""
    if (base := _base_of(source, keywords)) is None:
        return _load_full(source, keywords, build)
    path = _optional_file(source, sidecar.NAME, keywords)
    record = None if path is None else sidecar.read(path)
    if record is not None:
        _refuse_rope_keywords(keywords)
    own = {k: v for k, v in keywords.items() if k not in ("revision", "subfolder")}
    with _explained(base, "its base ") as base_source:
        model = _load_full(base_source, own, build)
    if record and not settings.agree(record.original, settings.read(original_config(model))):
        raise InputError(f"it was saved on other rope settings than {base} has: {record.original}")
    if path is not None:
        restore(model, record.scheme if record else None)
        encoding_weights.read(model, lambda n: _optional_file(source, n, keywords), adapter=True)
    return model


def _load_full(source: str, keywords: dict[str, Any], build: Callable[..., Any]) -> Any:
    trust = {k: v for k, v in keywords.items() if k == "trust_remote_code"}
    with settings.quiet():
        config = AutoConfig.from_pretrained(source, **_hub(keywords), **trust)
    text_config = config.get_text_config()
    if (record := settings.stored_record(text_config)) is None:
        return build(source, **(keywords or {"config": config}))
    _refuse_rope_keywords(keywords)
    settings.write(text_config, record.original)
    # Given a config, from_pretrained no longer applies keywords to it.
    overrides = set(keywords) & set(vars(config)) - {"dtype", "quantization_config"}
    config.update({key: keywords[key] for key in overrides})
    rest = {key: keywords[key] for key in keywords.keys() - overrides}
    if record.scheme.replaces_rope and build is not _outline:
        build = _apart_from_encoding
    restore(model := build(source, config=config, **rest), record.scheme)
    encoding_weights.read(model, lambda name: _optional_file(source, name, keywords), adapter=False)
    return model


def _outline(_source: str, config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def _apart_from_encoding(source: str, **keywords: Any) -> Any:
    """Load with no report of the encoding's parameters as unexpected."""
    with settings.quiet():
        model, report = AutoModelForCausalLM.from_pretrained(
            source, output_loading_info=True, **keywords
        )
    if report["missing_keys"]:
        raise InputError(f"it lacks the weight {min(report['missing_keys'])}")
    return model


def _refuse_rope_keywords(keywords: dict[str, Any]) -> None:
    if clash := sorted(_ROPE_KEYWORDS & set(keywords)):
        raise InputError(
            f"it stores its own scheme, which conflicts with {', '.join(clash)}. "
            "Load it as it is, and then patch it."
        )
