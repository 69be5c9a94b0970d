"""Patch, describe and unpatch one model instance."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_posenc.errors import InputError
from hf_posenc.patching import parameters, settings, weightless
from hf_posenc.patching.retrieval.fitting import fit
from hf_posenc.patching.rotary_info import (
    RotaryInfo,
    find_decoder,
    inspect_rotary,
    settings_of,
    sliding_window_everywhere,
)
from hf_posenc.patching.settings import Record
from hf_posenc.patching.state import Model, record_in, state_of, switch
from hf_posenc.patching.window import STATED, ContextWindow, read_window
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.self_extend import SelfExtend


def patch(model: Model, method: str | Scheme = "auto", **options: Any) -> Model:
    """Give a model a longer context, in place.

    The patch proves itself on a few tokens, and warns if it rightly changes nothing. ``auto`` first
    probes the model for its retrieval heads, on about 10,000 tokens. A second patch replaces the
    first. An encoding keeps its parameters when it is patched in again, as for another length.

    Args:
        model: A transformers model with a rotary embedding, alone or inside peft.
        method: A name from ``methods()``, or a scheme such as ``Yarn(factor=4)``. ``"none"``
            returns to the scheme that the model was saved with, if any.
        **options: ``max_length`` or ``factor``, ``original_length``, and the method's own options.

    Returns:
        ``model``.

    Raises:
        ValueError: If an option is bad, or the model cannot take the method. The model is then
            left as it was.
    """
    scheme = registry.build(method, options)
    decoder = find_decoder(model)
    state, weights = state_of(decoder), parameters.held(decoder)
    if weights is not None and state.saved_weights in [*weights.modules()]:
        # peft may have wrapped them since.
        state.saved_weights = weights
    if scheme is None:
        if given := [f"{key}={value}" for key, value in options.items() if value is not None]:
            warnings.warn(
                f"The method none extends nothing, so {' and '.join(given)} has no effect. "
                "Name another method, such as auto.",
                stacklevel=2,
            )
        return switch(model, state.saved, state.saved_weights)
    resolved, rotary = resolve(model, scheme)
    if state.saved and state.saved.replaces_rope and type(resolved) is not type(state.saved):
        warnings.warn(
            f"This model was saved with {state.saved.name} in place of RoPE, and {resolved.name} "
            f"replaces that. For a new length alone, name the method {state.saved.name} again.",
            stacklevel=2,
        )
    remark = None
    if resolved.needs_probe:
        resolved, remark = fit(model, cast(SelfExtend, resolved), rotary.rope)
    earlier = (describe(model), weights), (state.saved, state.saved_weights)
    if no_weights := weightless.has_no_weights(decoder):
        with torch.device("cpu"):
            # Inside accelerate's init_empty_weights, an encoding would get no values to run with.
            if not (resolved.replaces_rope and weightless.new_weights_are_empty()):
                switch(weightless.runnable_copy(model), resolved, check=True)
    switch(model, resolved, parameters.carried(resolved, earlier), check=not no_weights)
    if remark:
        warnings.warn(remark, stacklevel=2)
    config = original_config(model)
    _warn_of_limits(resolved, rotary, config)
    if scheme.original_length is None and state.saved is None:
        _warn_of_window(resolved, read_window(config, rotary.scaled_type))
    return model


def unpatch(model: Model) -> Model:
    """Give a model back its own positions, attention back end and config.

    Args:
        model: A model, patched or not.

    Returns:
        ``model``.

    Raises:
        ValueError: If ``model`` is no loaded model.
    """
    return model if describe(model) is None else switch(model, None)


def describe(model: nn.Module) -> Scheme | None:
    """Say which scheme a model runs under.

    Args:
        model: A model, patched or not.

    Returns:
        The scheme with all its values filled in, or None.

    Raises:
        ValueError: If ``model`` is no loaded model, or the scheme in its config is damaged.
    """
    record = record_of(model)
    return None if record is None else record.scheme


@contextlib.contextmanager
def patched(model: Model, method: str | Scheme = "auto", **options: Any) -> Iterator[Model]:
    """Patch a model inside a ``with`` block, and then restore the scheme that it had before.

    Args:
        model: As for ``patch``.
        method: As for ``patch``.
        **options: As for ``patch``.

    Returns:
        A context manager that gives ``model``.

    Raises:
        ValueError: As ``patch`` does.
    """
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


def original_config(model: nn.Module) -> PreTrainedConfig:
    """Return a copy of the decoder's config as it is without a scheme."""
    config, record = copy.deepcopy(find_decoder(model).config), record_of(model)
    settings.write(config, settings.read(config) if record is None else record.original)
    return config


def rotary_info_of(model: nn.Module) -> RotaryInfo:
    """Return the traits of the model's rotary embedding as it is without a scheme."""
    return inspect_rotary(type(state_of(find_decoder(model)).stock_rotary), original_config(model))


def window_of(model: nn.Module) -> int:
    """Return the length that a patch extends from, as the saved scheme or the config says."""
    saved = saved_scheme(model)
    return (saved.original_length if saved else None) or rotary_info_of(model).rope.window


def window_in_force(model: nn.Module) -> int:
    """Return the window that the scheme in force extends, or else the model's own."""
    scheme = describe(model)
    return (scheme.original_length if scheme else None) or window_of(model)


def resolve(model: nn.Module, scheme: Scheme) -> tuple[Scheme, RotaryInfo]:
    """Fill in a scheme for a model, without patching it."""
    state, config = state_of(find_decoder(model)), original_config(model)
    rotary = inspect_rotary(type(state.stock_rotary), config)
    window = state.saved.original_length if state.saved else None
    if scheme.original_length is None and window not in (None, rotary.rope.window):
        scheme = replace(scheme, original_length=window)
    resolved = scheme.resolve(rotary.rope)
    if not scheme.origin:
        source = read_window(config, rotary.scaled_type).source
        resolved = replace(resolved, origin=resolved.origin.replace(STATED, source))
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


def _warn_of_window(scheme: Scheme, window: ContextWindow) -> None:
    if window.alternative:
        warnings.warn(
            "This config does not say whether its length stands before or after its own scaling. "
            f"The patch takes the model to reach {window.reach} tokens already. If it reaches "
            f"{window.alternative}, give original_length={window.alternative}.",
            stacklevel=3,
        )
    elif window.source != STATED and scheme.target_length == window.reach:
        warnings.warn(
            f"The model already reaches {window.reach} tokens, by {window.source}, so the patch "
            "extends nothing.",
            stacklevel=3,
        )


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
