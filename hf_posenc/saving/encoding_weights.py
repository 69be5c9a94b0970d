"""Store and read an encoding's own parameters.

A full model holds them among its weights. Beside an adapter they get a file of their own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import parameters
from hf_posenc.patching.api import describe
from hf_posenc.patching.rotary_info import find_decoder

NAME = "hf_posenc.safetensors"
_WHOLE = "model.safetensors"
Find = Callable[[str], str | None]
"""Gives the path of one of a folder's files, if it is there."""


def _own(model: Any) -> dict[str, torch.Tensor]:
    held = None if describe(model) is None else parameters.held(find_decoder(model))
    return {f"{parameters.MODULE}.{k}": v for k, v in parameters.values(held).items()}


def write_beside_adapter(model: Any, folder: Path) -> None:
    """Write the parameters, or if there are none, remove those of an earlier save."""
    if own := _own(model):
        save_file({k: v.detach().cpu().contiguous() for k, v in own.items()}, folder / NAME)
    else:
        (folder / NAME).unlink(missing_ok=True)


@torch.no_grad()
def read(model: Any, find: Find, *, adapter: bool) -> None:
    """Fill the parameters of the encoding in force from the files of a model or an adapter."""
    left = {name: value for name, value in _own(model).items() if not value.is_meta}
    if not left:
        return
    names = {NAME if adapter else _WHOLE}
    if not adapter and find(_WHOLE) is None and (index := find(f"{_WHOLE}.index.json")):
        names = set(checks.json_object(index)["weight_map"].values())
    for path in filter(None, map(find, sorted(names))):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                name = ".".join(key.split(".")[-2:])
                if name in left and (stored := file.get_tensor(key)).shape == left[name].shape:
                    left.pop(name).copy_(stored)
    if left:
        raise InputError(f"it lacks its encoding's {next(iter(left))}, or has it in another shape")
