"""Patch, describe and unpatch one model instance."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from hf_posenc.errors import InputError
from hf_posenc.patching import parameters, settings
from hf_posenc.patching.rotary_info import (
    RotaryInfo,
    find_decoder,
    inspect_rotary,
    settings_of,
    sliding_window_everywhere,
)
from hf_posenc.patching.settings import Record
from hf_posenc.patching.state import Model, record_in, state_of, switch
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme


def patch(model: Model, method: str | Scheme = "auto", **options: Any) -> Model:
    """Give ``model`` a longer context, in place, and return it.

    ``method`` is a name from ``methods()`` or a scheme such as ``Yarn(factor=4)``. The keywords
    are ``max_length`` or ``factor``, ``original_length``, and the method's own options. A second
    patch replaces the first, and ``"none"`` returns to the scheme that the model was saved with.
    An encoding keeps its parameters when it is patched in again, as for another length.
    Bad input raises ``ValueError`` and leaves the model as it was.
    """
    scheme = registry.build(method, options)
    decoder = find_decoder(model)
    state, weights = state_of(decoder), parameters.held(decoder)
    if weights is not None and state.saved_weights in [*weights.modules()]:
        # peft may have wrapped them since.
        state.saved_weights = weights
    if scheme is None:
        return switch(model, state.saved, state.saved_weights)
    resolved, rotary = resolve(model, scheme)
    if state.saved and state.saved.replaces_rope and type(resolved) is not type(state.saved):
        warnings.warn(
            f"This model was saved with {state.saved.name} in place of RoPE, and {resolved.name} "
            f"replaces that. For a new length alone, name the method {state.saved.name} again.",
            stacklevel=2,
        )
    earlier = (describe(model), weights), (state.saved, state.saved_weights)
    switch(model, resolved, parameters.carried(resolved, earlier))
    _warn_of_limits(resolved, rotary, original_config(model))
    return model


def unpatch(model: Model) -> Model:
    """Give ``model`` back its own positions, attention back end and config, and return it."""
    return model if describe(model) is None else switch(model, None)


def describe(model: nn.Module) -> Scheme | None:
    """Return the scheme in force with all its values filled in, or None."""
    record = record_of(model)
    return None if record is None else record.scheme


@contextlib.contextmanager
def patched(model: Model, method: str | Scheme = "auto", **options: Any) -> Iterator[Model]:
    """Patch ``model`` inside a ``with`` block, and then restore the scheme it had before."""
    before, weights = describe(model), parameters.held(find_decoder(model))
    patch(model, method, **options)
    try:
        yield model
    finally:
        switch(model, before, weights)


def record_of(model: nn.Module) -> Record | None:
    """Return the record of the scheme in force."""
    try:
        decoder = find_decoder(model)
    except InputError:
        if isinstance(model, nn.Module):
            return None
        raise
    return record_in(decoder)


def original_config(model: nn.Module) -> Any:
    """Return a copy of the decoder's config as it is without a scheme."""
    config, record = copy.deepcopy(find_decoder(model).config), record_of(model)
    settings.write(config, settings.read(config) if record is None else record.original)
    return config


def rotary_info_of(model: nn.Module) -> RotaryInfo:
    """Return the traits of the model's rotary embedding as it is without a scheme."""
    return inspect_rotary(type(state_of(find_decoder(model)).stock_rotary), original_config(model))


def window_of(model: nn.Module) -> int:
    """Return the length that the model was trained on, as its saved scheme or its config says."""
    saved = saved_scheme(model)
    return (saved.original_length if saved else None) or rotary_info_of(model).rope.window


def window_in_force(model: nn.Module) -> int:
    """Return the window that the scheme in force extends, or else the model's own."""
    scheme = describe(model)
    return (scheme.original_length if scheme else None) or window_of(model)


def resolve(model: nn.Module, scheme: Scheme) -> tuple[Scheme, RotaryInfo]:
    """Fill in a scheme for a model, without patching it."""
    rotary = rotary_info_of(model)
    if scheme.original_length is None and (window := window_of(model)) != rotary.rope.window:
        scheme = replace(scheme, original_length=window)
    resolved = scheme.resolve(rotary.rope)
    return resolved, rotary.with_window(resolved.original_length)


def restore(model: nn.Module, scheme: Scheme | None) -> None:
    """Apply the scheme that a model was saved with."""
    switch(model, None if scheme is None else resolve(model, scheme)[0])
    count_as_saved(model)


def count_as_saved(model: nn.Module) -> None:
    """Make the scheme in force the one that the method ``none`` returns to."""
    state = state_of(decoder := find_decoder(model))
    state.saved, state.saved_weights = describe(model), parameters.held(decoder)


def saved_scheme(model: nn.Module) -> Scheme | None:
    """Return the scheme that a model was loaded with, whatever is in force now."""
    return state_of(find_decoder(model)).saved


def _warn_of_limits(scheme: Scheme, rotary: RotaryInfo, config: Any) -> None:
    if scheme.is_identity(rotary.rope):
        return
    if (window := sliding_window_everywhere(config)) and window < scheme.target_length:
        warnings.warn(
            f"Every layer of this model sees only the last {window} tokens. No position encoding "
            f"lets it attend directly across max_length={scheme.target_length}.",
            stacklevel=3,
        )
    own = settings_of(config, rotary.scaled_type)
    switches = own["rope_type"] == "longrope" and own["short_factor"] != own["long_factor"]
    if switches and not scheme.replaces_rope:
        warnings.warn(
            "This checkpoint switches between short and long LongRoPE factors. The patch extends "
            "the long ones, which now also serve short inputs.",
            stacklevel=3,
        )
