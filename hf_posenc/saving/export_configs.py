"""An export's config files: those of its source, with what has changed since it was loaded."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from hf_posenc.patching import settings
from hf_posenc.patching.saved_files import NEEDS_REMOTE_CODE, write_json
from hf_posenc.patching.window import ORIGINAL, note_trained_length
from hf_posenc.saving import runtimes
from hf_posenc.saving.sources import Source

_NOTES = ("_name_or_path", "transformers_version", "_from_model_config", "architectures")
_GENERATION = "generation_config.json"


def write_config(
    model: Any, source: Source | None, has_all_weights: bool, folder: Path
) -> dict[str, Any]:
    """Write ``config.json`` for a new base model.

    Args:
        model: The transformers model, with the rope settings and the dtype to write.
        source: Where it was loaded from, if that is known.
        has_all_weights: Whether the export has all of the source's weights. A text model that was
            loaded out of a multimodal checkpoint is then exported inside it.
        folder: The export.

    Returns:
        The decoder's part of what was written.
    """
    config, whole = model.config, None
    if source is not None:
        with settings.quiet():
            loaded = AutoConfig.from_pretrained(source.name, **source.hub, trust_remote_code=False)
        stored = source.json("config.json") or {}
        if type(loaded) is type(config):
            _apply_changes(whole := stored, _values(loaded), _values(config))
        elif has_all_weights and type(loaded.get_text_config()) is type(config):
            inner = (whole := stored).get("text_config", stored)
            _apply_changes(inner, _values(loaded.get_text_config()), _values(config))
    if whole is None:
        whole = json.loads(config.to_json_string())
    if whole.get("attn_implementation") == NEEDS_REMOTE_CODE:
        del whole["attn_implementation"], whole["architectures"]
    if not has_all_weights or not whole.get("architectures"):
        whole["architectures"] = [type(model).__name__]
    # A source's own modelling code would not know the new rope settings.
    whole.pop("auto_map", None)

    text_config = config.get_text_config()
    text: dict[str, Any] = whole.get("text_config", whole)
    text.pop(settings.RECORD, None)
    text.update(settings.read(text_config))
    if hasattr(text_config, settings.RECORD):
        note_trained_length(text)
    rope = runtimes.scaled_settings(text)
    is_static = "attention_factor" in rope and rope.get("short_factor", 0) == rope.get(
        "long_factor"
    )
    if is_static and not hasattr(type(text_config), ORIGINAL):
        # Equal LongRoPE factors need no threshold, and vLLM would take this key for the length.
        text.pop(ORIGINAL, None)
    runtimes.add_older_layout(text)
    for part in (whole, text):
        part["dtype"] = part["torch_dtype"] = str(config.dtype).removeprefix("torch.")
    write_json(folder / "config.json", whole)
    return text


def write_generation_config(config: Any, source: Source | None, folder: Path) -> None:
    """Write ``generation_config.json`` unchecked, since many that are published fail the check."""
    path = None if source is None else source.file(_GENERATION)
    if source is None or path is None:
        write_json(folder / _GENERATION, json.loads(config.to_json_string()))
        return
    stored = source.json(_GENERATION) or {}
    with settings.quiet():
        loaded = GenerationConfig.from_dict(copy.deepcopy(stored))
    if _apply_changes(stored, _values(loaded), _values(config)):
        write_json(folder / _GENERATION, stored)
    else:
        shutil.copyfile(path, folder / _GENERATION)


def _values(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return values


def _apply_changes(stored: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Make in ``stored`` the changes from ``old`` to ``new``. Return whether there were any."""
    changed = [k for k in {**old, **new} if k not in _NOTES and old.get(k) != new.get(k)]
    for key in changed:
        nested = isinstance(old.get(key), dict) and isinstance(new.get(key), dict)
        if nested and "model_type" in new[key] and (key in stored or key == "text_config"):
            # Older multimodal configs have the text model's keys at the top.
            _apply_changes(stored.get(key) or stored, old[key], new[key])
        elif key in new:
            stored[key] = new[key]
        else:
            stored.pop(key, None)
    return bool(changed)
