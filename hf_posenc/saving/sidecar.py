"""An adapter's scheme. peft stores nothing of the base config, so it gets a file of its own."""

import json
from pathlib import Path
from typing import Any

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching.api import record_of
from hf_posenc.patching.settings import Record
from hf_posenc.saving import encoding_weights

NAME = "hf_posenc.json"
FORMAT_VERSION = 1
_NOTICE = """
## Position encoding

Load this adapter with `hf_posenc.load(folder)`. It needs the position scheme in `hf_posenc.json`,
which peft and `from_pretrained` ignore: with them the model runs, on the wrong positions.
"""


def write(model: Any, folder: Path) -> None:
    """Store the scheme in force beside an adapter, and say in its card how to load it."""
    record = record_of(model)
    encoding_weights.write_beside_adapter(model, folder)
    data = {"format_version": FORMAT_VERSION, "record": record and record.to_dict()}
    (folder / NAME).write_text(json.dumps(data, indent=2) + "\n", "utf-8")
    card = folder / "README.md"
    text = card.read_text("utf-8") if card.exists() else ""
    if record is not None and _NOTICE not in text:
        card.write_text(text + _NOTICE, "utf-8")


def read(path: checks.PathLike) -> Record | None:
    """Return the stored record, or None for an adapter that was saved with no scheme."""
    data = checks.json_object(path)
    checks.format_version(data, FORMAT_VERSION, str(path))
    if "record" not in data:
        raise InputError(f"{path} lacks its record")
    return None if data["record"] is None else Record.from_dict(data["record"])
