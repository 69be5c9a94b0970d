"""What a patch writes into the config: stock settings where they exist, and its own record."""

import contextlib
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import logging

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching.rotary_info import RotaryInfo, inspect_rotary, settings_of
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.rope import RopeTable
from hf_posenc.schemes.static import Static

FORMAT_VERSION = 1
RECORD = "hf_posenc"
NEEDS_PLUGIN = "load this model with hf_posenc.load"
_FIELDS = ("max_position_embeddings", "rope_parameters")

Settings = dict[str, Any]
"""A config's ``max_position_embeddings`` and ``rope_parameters``."""


@dataclass(frozen=True)
class Record:
    """A scheme, with the settings that it replaced and those that it wrote."""

    scheme: Scheme
    original: Settings
    written: Settings

    @property
    def needs_plugin(self) -> bool:
        """Whether stock transformers refuses the written settings."""
        return NEEDS_PLUGIN in str(self.written)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "scheme": registry.to_dict(self.scheme),
            "original": copy.deepcopy(self.original),
            "written": copy.deepcopy(self.written),
        }

    @classmethod
    def from_dict(cls, data: Any) -> "Record":
        checks.format_version(data, FORMAT_VERSION, "The stored hf_posenc scheme")
        for part in ("original", "written"):
            if not isinstance(data.get(part), dict) or set(data[part]) != set(_FIELDS):
                raise InputError(f"The stored hf_posenc scheme lacks its {part} rope settings")
        return cls(registry.from_dict(data.get("scheme")), data["original"], data["written"])


def read(config: Any) -> Settings:
    """Return a copy of a config's settings."""
    return {name: copy.deepcopy(getattr(config, name)) for name in _FIELDS}


def write(config: Any, settings: Settings, record: Record | None = None) -> None:
    """Set a config's settings, and set or remove its record."""
    for name in _FIELDS:
        setattr(config, name, copy.deepcopy(settings[name]))
    vars(config).pop(RECORD, None)
    if record is not None:
        setattr(config, RECORD, record.to_dict())


def stored_record(config: Any) -> Record | None:
    """Return the record in a config that was loaded from disk."""
    if (stored := getattr(config, RECORD, None)) is None:
        return None
    record = Record.from_dict(stored)
    if agree(record.written, found := read(config)):
        return record
    if NEEDS_PLUGIN in str(found):
        raise InputError(
            f"its length or rope settings were edited after it was saved with {record.scheme.name} "
            f"for {record.scheme.max_length} tokens. Undo the edit, load it, and patch it anew."
        )
    # Stock settings that were edited after saving make this a new base model.
    return None


def agree(expected: Any, found: Any) -> bool:
    """Compare settings, apart from keys that transformers adds as it loads them."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return all(agree(value, found.get(key)) for key, value in expected.items())
    return bool(expected == found)


def for_scheme(
    scheme: Scheme, rotary: RotaryInfo, rotary_class: Any, config: Any
) -> tuple[Settings, RopeTable | None]:
    """Return settings under which stock transformers gives the scheme's logits, or cannot load.

    With them comes stock's table for them, if any. It differs from the scheme's in rounding alone,
    but positions magnify that, so it is the one to use.

    ``config`` is the unpatched one. Each candidate is tried on a fresh config and rotary module,
    since some families reject or rename rope types.
    """
    kind, rope = rotary.scaled_type, rotary.rope
    own = settings_of(config, kind)

    def candidate(parameters: dict[str, Any]) -> Settings:
        whole = parameters if kind is None else {**config.rope_parameters, kind: parameters}
        return {"max_position_embeddings": scheme.target_length, "rope_parameters": whole}

    if scheme.is_identity(rope):
        return read(config), None
    shape = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
    if isinstance(scheme, Static) and not (table := scheme.rope_table(rope)).start_tokens:
        divisors = rope.own_divisors * rope.table.inv_freq / table.inv_freq
        general = {
            "rope_type": "longrope",
            "short_factor": divisors.tolist(),
            "long_factor": divisors.tolist(),
            "factor": scheme.scaling_factor,
            "attention_factor": table.attention_factor,
            "original_max_position_embeddings": rope.window,
        }
        for parameters in filter(None, (scheme.rope_parameters(rope), general)):
            loaded = _reloaded(config, candidate(shape | parameters))
            if loaded is not None and (stock := _matching(table, kind, rotary_class, loaded)):
                return read(loaded), stock
    unknown_type = candidate(shape | {"rope_type": NEEDS_PLUGIN})
    if _reloaded(config, unknown_type) is not None:
        return unknown_type, None
    # This family would refuse to save an unknown type. A base that is no number stops it too.
    return candidate(shape | {"rope_type": "default", "rope_theta": NEEDS_PLUGIN}), None


def _reloaded(config: Any, settings: Settings) -> Any:
    """Return the config as it would load with these settings, or None if it rejects them."""
    data = config.to_dict() | copy.deepcopy(settings)
    # Each family validates in its own way, with its own exception types.
    with quiet(), contextlib.suppress(Exception):
        return type(config).from_dict(data)
    return None


def _matching(
    table: RopeTable, kind: str | None, rotary_class: Any, config: Any
) -> RopeTable | None:
    with quiet(), contextlib.suppress(ValueError):
        stock = inspect_rotary(rotary_class, config).ropes[kind].table
        same = torch.allclose(stock.inv_freq, table.inv_freq, rtol=1e-5, atol=0)
        if same and math.isclose(stock.attention_factor, table.attention_factor, rel_tol=1e-6):
            return stock
    return None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' remarks on settings that are only being tried."""
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)
