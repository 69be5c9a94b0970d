"""The models of a run, each checked from its config before any weights are loaded."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_posenc.errors import InputError
from hf_posenc.patching.api import (
    count_as_saved,
    describe,
    patch,
    resolve,
    rotary_info_of,
    window_of,
)
from hf_posenc.patching.modes import evaluating
from hf_posenc.runs.devices import Placement
from hf_posenc.saving.folders import as_tokenizer, load_outline, load_tokenizer
from hf_posenc.schemes import specs
from hf_posenc.schemes.base import Scheme

_SAMPLES_PER_TENSOR = 64


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """A model to evaluate. ``source`` is its name, or the caller's loaded model.

    A named model with a ``scheme`` runs as if it had been saved with that.
    """

    label: str
    source: Any
    outline: Any
    tokenizer: Any
    scheme: Scheme | None = None

    @property
    def preloaded(self) -> bool:
        """Whether the model is the caller's own, and is not loaded by name."""
        return self.source is self.outline

    @property
    def window(self) -> int:
        """The length that the model was trained on, before any scheme."""
        return window_of(self.outline)

    def schemes(
        self, methods: dict[str, Scheme | None], target: int, window: int | None
    ) -> dict[str, Scheme | None]:
        """Resolve each method for this model."""
        target = max(target, window or self.window)
        return {
            label: scheme and resolve(self.outline, specs.sized(scheme, target, window))[0]
            for label, scheme in methods.items()
        }

    def usual_methods(self) -> list[Any]:
        """The model as it was loaded, beside the caller's own patch or else ``auto``."""
        own = describe(self.outline) if self.preloaded else None
        return ["none", own or "auto"]

    @contextlib.contextmanager
    def loaded(self, placement: Placement) -> Iterator[Any]:
        """Yield the model in evaluation mode, and leave the caller's own as it was."""
        model = self.source if self.preloaded else placement.load(self.source)
        if self.scheme is not None:
            count_as_saved(patch(model, self.scheme))
        with evaluating(model):
            yield model


def choose_models(models: Any, tokenizer: Any) -> list[EvaluatedModel]:
    """Return subjects for one model, a list of them, or a mapping from labels to them."""
    if not isinstance(models, Mapping):
        several = models if isinstance(models, list | tuple) else [models]
        models = {_name(model) or "model": model for model in several}
        if len(models) < len(several):
            raise InputError("Two models have the same name. In Python, pass {label: model}.")
    if not models:
        raise InputError("Give at least one model")
    tokenizer = None if tokenizer is None else as_tokenizer(tokenizer)
    subjects = []
    for label, model in models.items():
        if isinstance(model, EvaluatedModel):
            subjects.append(model)
            continue
        outline = model if isinstance(model, nn.Module) else load_outline(model)
        rotary_info_of(outline)
        if tokenizer is None and not _name(model):
            raise InputError("This model was not loaded by name, so pass its tokenizer too")
        own = load_tokenizer(_name(model)) if tokenizer is None else tokenizer
        subjects.append(EvaluatedModel(str(label), model, outline, own))
    return subjects


def _name(model: Any) -> str:
    return str(getattr(model, "name_or_path", "") if isinstance(model, nn.Module) else model)


def fingerprint(model: nn.Module) -> str:
    """Return a hash of a sample from each weight, which tells retrained models apart."""
    found = hashlib.sha256()
    for weight in model.parameters():
        if not weight.is_meta:
            step = weight.numel() // _SAMPLES_PER_TENSOR | 1
            found.update(repr(weight.detach().flatten()[::step].tolist()).encode())
    return found.hexdigest()[:16]
