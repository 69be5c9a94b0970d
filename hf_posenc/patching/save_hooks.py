"""Make ``save_pretrained`` of a patched model store its scheme, whoever calls it.

Trainer, TRL and ``push_to_hub`` all save through that method, so a patch overrides it on the
instance. peft wraps a model in an object with a method of its own, often after the patch. torch's
hook on the registration of modules tells us of that wrapper. It leaves every model alone that has
no such override.
"""

import gc
import inspect
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_posenc import staging
from hf_posenc.patching import saved_files
from hf_posenc.patching.rotary_info import find_decoder

_METHOD = "save_pretrained"
_UPLOAD = "_upload_modified_files"
_STALE_MODEL = ("model.safetensors", "model.safetensors.index.json", "model-*-of-?????.safetensors")
_STALE_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin", saved_files.ENCODING_WEIGHTS)


class SaveWithScheme:
    """A model's ``save_pretrained``, with the scheme's files added, and all or nothing."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.overridden = vars(model).get(_METHOD)

    def __call__(self, save_directory: Any, *args: Any, **keywords: Any) -> None:
        if Path(save_directory).is_file():
            self._stock(save_directory, *args, **keywords)
            return
        signature = inspect.signature(getattr(type(self.model), _METHOD))
        keywords |= dict(zip(list(signature.parameters)[2:], args, strict=False))
        folder, writes = Path(save_directory), keywords.get("is_main_process", True)
        if not _is_peft_model(self.model):
            writes = writes and rank() == 0
        if not writes:
            self._stock(save_directory, **keywords)
        elif rank() > 0 or keywords.get("distributed_checkpoint"):
            # Several processes write into this folder.
            self.write(folder, keywords)
        else:
            if keywords.get("push_to_hub"):
                keywords.setdefault("repo_id", folder.name)
            with staging.staged_folder(folder, stale=self.stale(keywords)) as staged:
                copy_card(folder, staged)
                self.write(staged, keywords)

    def write(self, folder: Path, keywords: dict[str, Any]) -> None:
        """Write the model and its scheme straight into ``folder``."""

        def add_scheme() -> None:
            for name in self._adapter_folders(keywords):
                saved_files.add_to_adapter(self.model, folder / name, keywords.get("state_dict"))
            if not holds_adapter(self.model):
                saved_files.add_to_model(self.model, folder)

        def upload(*args: Any, **more: Any) -> Any:
            add_scheme()
            del vars(self.model)[_UPLOAD]
            return getattr(self.model, _UPLOAD)(*args, **more)

        vars(self.model)[_UPLOAD] = upload
        try:
            self._stock(str(folder), **keywords)
            if _UPLOAD in vars(self.model):
                add_scheme()
        finally:
            vars(self.model).pop(_UPLOAD, None)

    def stale(self, keywords: dict[str, Any]) -> list[str]:
        """Return patterns of the files of an earlier save that this one outdates."""
        if holds_adapter(self.model):
            folders = self._adapter_folders(keywords)
            return [str(Path(folder, name)) for folder in folders for name in _STALE_ADAPTER]
        return [f"{saved_files.REMOTE_MODULE}.py", *_STALE_MODEL * (not keywords.get("variant"))]

    def _adapter_folders(self, keywords: dict[str, Any]) -> list[str]:
        if not _is_peft_model(self.model):
            return [""] if holds_adapter(self.model) else []
        if (names := keywords.get("selected_adapters")) is None:
            names = self.model.peft_config
        return ["" if name == "default" else name for name in names]

    def _stock(self, *args: Any, **keywords: Any) -> None:
        if self.overridden is None:
            getattr(type(self.model), _METHOD)(self.model, *args, **keywords)
        else:
            self.overridden(*args, **keywords)


def holds_adapter(model: Any) -> bool:
    """Return whether ``save_pretrained`` writes an adapter, and not the full model."""
    return _is_peft_model(model) or bool(vars(model).get("_hf_peft_config_loaded"))


def hook_of(model: Any) -> SaveWithScheme:
    """Return the model's override of ``save_pretrained``, or one that is not installed."""
    hook = vars(model).get(_METHOD)
    return hook if isinstance(hook, SaveWithScheme) else SaveWithScheme(model)


def copy_card(folder: Path, staged: Path) -> None:
    """Copy the model card, which a save updates and does not replace."""
    if (folder / saved_files.CARD).is_file():
        shutil.copyfile(folder / saved_files.CARD, staged / saved_files.CARD)


def install(model: nn.Module) -> None:
    """Override ``save_pretrained`` on each part of ``model`` that holds the decoder."""
    decoder = find_decoder(model)
    candidates = list(model.modules())
    if "peft_config" in vars(model) and not holds_adapter(model) and _METHOD not in vars(model):
        # The model is already inside a PeftModel, to which it holds no reference.
        candidates += filter(_is_peft_model, gc.get_objects())
    for module in candidates:
        if hasattr(type(module), _METHOD) and decoder in module.modules():
            vars(module)[_METHOD] = hook_of(module)


def remove(model: nn.Module) -> None:
    """Give back ``save_pretrained``. An adapter keeps ours, to undo an earlier save's scheme."""
    for module in model.modules():
        hook = vars(module).get(_METHOD)
        if isinstance(hook, SaveWithScheme) and not holds_adapter(module):
            del vars(module)[_METHOD]
            if hook.overridden is not None:
                vars(module)[_METHOD] = hook.overridden


def _is_peft_model(candidate: Any) -> bool:
    # Without importing peft, and without asking a proxy object for its class.
    return issubclass(type(candidate), getattr(sys.modules.get("peft"), "PeftModel", ()))


def rank() -> int:
    """Return the rank of this process among those that train or hold one model."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if distributed else 0


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_model" and child is not None and _is_peft_model(parent):
        hooks = (vars(module).get(_METHOD) for module in child.modules())
        if any(isinstance(hook, SaveWithScheme) for hook in hooks):
            vars(parent)[_METHOD] = hook_of(parent)


nn.modules.module.register_module_module_registration_hook(_on_registration)
