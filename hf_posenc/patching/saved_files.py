"""What a save adds to the files of transformers and peft, so that the scheme travels with them."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import parameters, settings
from hf_posenc.patching.rotary_info import find_decoder

SIDECAR = "hf_posenc.json"
SIDECAR_VERSION = 1
ENCODING_WEIGHTS = "hf_posenc.safetensors"
EXTRA_WEIGHTS = "trainable_params.bin"
EXTRA_PARAMETERS = "_hf_posenc_extra_parameters"
"""On a decoder: the base model's parameters that its adapter's folder replaced, by name."""

CARD = "README.md"
REMOTE_MODULE = "modeling_hf_posenc"
NEEDS_REMOTE_CODE = (
    "none: this model needs the package hf-posenc. Install it, and pass trust_remote_code=True "
    "or call hf_posenc.load"
)
_REMOTE_CODE = '''"""Loads this folder with its position scheme, through the package hf-posenc."""

from hf_posenc.saving.remote_code import CausalLMLoader, ImageTextToTextLoader  # noqa: F401
'''
_SECTION = re.compile(r"\n*<!-- hf_posenc -->.*?<!-- /hf_posenc -->\n?", re.DOTALL)
_ADAPTER_NOTICE = (
    "Load this adapter with `hf_posenc.load(folder)`. It needs the position scheme in "
    "`hf_posenc.json`,\nwhich peft and `from_pretrained` ignore: with them the model runs, on the "
    "wrong positions."
)
_STOCK_NOTICE = (
    "The rope settings in `config.json` hold the scheme, so transformers 5 loads this folder with "
    "no plugin.\nFor other runtimes, run `hf-posenc export` on it."
)
_PLUGIN_NOTICE = """It needs the package `hf-posenc`. With that installed, either line loads it:

```python
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
model = hf_posenc.load(folder)  # runs no code from the folder
```"""


def encoding_parameters(decoder: Any) -> dict[str, Tensor]:
    """Return the parameters of the encoding in force, by their stored names."""
    values = parameters.values(parameters.held(decoder))
    return {f"{parameters.MODULE}.{name}": value for name, value in values.items()}


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Write a config as transformers does."""
    path.write_text(json.dumps(data, indent=2, ensure_ascii=False) + "\n", "utf-8")


def add_to_adapter(model: Any, folder: Path, state_dict: dict[str, Tensor] | None) -> None:
    """Store the scheme beside an adapter, since peft stores nothing of the base config.

    Args:
        model: A model with an adapter.
        folder: The adapter's folder.
        state_dict: The gathered weights of a sharded model, if the caller gave them.
    """
    if (decoder := _decoder(model)) is None:
        return
    record, own = settings.stored_record(decoder.config), encoding_parameters(decoder)
    own |= {n: v for n in own for key, v in (state_dict or {}).items() if key.endswith(f".{n}")}
    if own:
        tensors = {name: value.detach().cpu().contiguous() for name, value in own.items()}
        save_file(tensors, folder / ENCODING_WEIGHTS)
    if extra := vars(decoder).get(EXTRA_PARAMETERS):
        torch.save({name: v.detach().cpu() for name, v in extra.items()}, folder / EXTRA_WEIGHTS)
    stored = {"format_version": SIDECAR_VERSION, "record": record and record.to_dict()}
    write_json(folder / SIDECAR, stored)
    _update_card(folder, record, _ADAPTER_NOTICE)


def add_to_model(model: Any, folder: Path) -> None:
    """Make the folder of a full model load itself, and give it a card.

    Where stock transformers has the scheme, the config is enough. Otherwise ``auto_map`` points to
    a file that calls the installed package. A model type that transformers knows loads without a
    look at ``auto_map``, so the config also names an attention back end that does not exist: the
    error then says what to do. TRL and ``pipeline`` load with the class in ``architectures``, so
    that names the auto class.
    """
    if (decoder := _decoder(model)) is None:
        return
    record = settings.stored_record(decoder.config)
    config = checks.json_object(folder / "config.json")
    if not model.is_remote_code():
        # It names files that stay behind in the source, as for Phi-3.
        config.pop("auto_map", None)
    if record is not None and record.needs_plugin:
        loaders = {}
        if type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            loaders["AutoModelForCausalLM"] = f"{REMOTE_MODULE}.CausalLMLoader"
        if type(model.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loaders["AutoModelForImageTextToText"] = f"{REMOTE_MODULE}.ImageTextToTextLoader"
        if loaders and not model.is_remote_code():
            is_wrapper = type(model) is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(
                type(model.config), None
            )
            config |= {"auto_map": loaders, "architectures": [[*loaders][-1 if is_wrapper else 0]]}
            config["attn_implementation"] = NEEDS_REMOTE_CODE
            (folder / f"{REMOTE_MODULE}.py").write_text(_REMOTE_CODE, "utf-8")
    write_json(folder / "config.json", config)
    _update_card(
        folder, record, _PLUGIN_NOTICE if record and record.needs_plugin else _STOCK_NOTICE
    )


def remove_loader(config: Any) -> None:
    """Take out of a loaded config what ``add_to_model`` put in, so that no code is looked for."""
    if REMOTE_MODULE in str(getattr(config, "auto_map", "")):
        del config.auto_map
        config.architectures = None
    if config._attn_implementation == NEEDS_REMOTE_CODE:
        config._attn_implementation = None


def _decoder(model: Any) -> Any:
    """A model with no rotary embedding can be saved too, and has no scheme."""
    try:
        return find_decoder(model)
    except InputError:
        return None


def _update_card(folder: Path, record: settings.Record | None, notice: str) -> None:
    """Replace our section of the model card, and keep the rest."""
    card = folder / CARD
    if record is None and not card.exists():
        return
    text = "---\nlibrary_name: transformers\ntags:\n- hf-posenc\n---\n"
    if card.exists():
        text = _SECTION.sub("\n", card.read_text("utf-8", "surrogateescape"))
        text = text.replace(f"\n## Position encoding\n\n{_ADAPTER_NOTICE}\n", "")
    if record is not None:
        scheme = record.scheme
        text = (
            f"{text.rstrip()}\n\n<!-- hf_posenc -->\n## Position encoding\n\n"
            f"This model runs under `{scheme.name}` for {scheme.max_length} tokens. Its original "
            f"context length is {scheme.original_length}.\n\n{notice}\n<!-- /hf_posenc -->\n"
        )
    card.write_text(text, "utf-8", "surrogateescape")
