"""Put a resolved scheme into a decoder, and take it out again."""

import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from hf_posenc.patching import parameters, routing, settings
from hf_posenc.patching.generation import KeptCache
from hf_posenc.patching.rotary import Rotary
from hf_posenc.patching.rotary_info import find_decoder, inspect_rotary
from hf_posenc.patching.settings import Record
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.static import Static
from hf_posenc.schemes.views import ByQuery

Model = TypeVar("Model", bound=nn.Module)
_STATE = "_hf_posenc"


@dataclass(eq=False)
class State:
    """What a decoder needs to become stock again, and the scheme that it was saved with."""

    stock_rotary: nn.Module
    saved: Scheme | None = None
    record: Record | None = None
    implementation: str | None = None
    hooks: list[Any] = field(default_factory=list)
    saved_weights: nn.Module | None = None


def record_in(decoder: Any) -> Record | None:
    """Return the record of a patch, or else the one that the config was loaded with."""
    state: State | None = vars(decoder).get(_STATE)
    return settings.stored_record(decoder.config) if state is None else state.record


def state_of(decoder: Any) -> State:
    """Return a decoder's state. That of a decoder with no patch is made anew at each call."""
    if (state := vars(decoder).get(_STATE)) is not None:
        assert isinstance(state, State)
        return state
    if (record := settings.stored_record(decoder.config)) is None:
        return State(decoder.rotary_emb)
    config = copy.deepcopy(decoder.config)
    settings.write(config, record.original)
    return State(type(decoder.rotary_emb)(config), record.scheme, record)


def switch(model: Model, scheme: Scheme | None, weights: nn.Module | None = None) -> Model:
    """Replace the scheme in force with a resolved one, or else leave it in force."""
    decoder = find_decoder(model)
    state = state_of(decoder)
    before = None if state.record is None else state.record.scheme
    weights_before = parameters.held(decoder)
    _own_config(model)
    vars(decoder)[_STATE] = state
    _remove(decoder, state)
    try:
        if scheme is not None:
            _install(model, state, scheme, weights)
    except BaseException:
        _remove(decoder, state)
        if before is not None:
            _install(model, state, before, weights_before)
        raise
    finally:
        if state.record is None and state.saved is None:
            del vars(decoder)[_STATE]
    return model


def _own_config(model: nn.Module) -> None:
    """Give the model a config of its own, since several models may have been built from one."""
    if _STATE in vars(find_decoder(model)):
        return
    copies: dict[int, Any] = {}
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            vars(module)["config"] = copy.deepcopy(config, copies)


def _install(model: nn.Module, state: State, scheme: Scheme, weights: nn.Module | None) -> None:
    decoder = find_decoder(model)
    config, stock = decoder.config, type(state.stock_rotary)
    rotary = inspect_rotary(stock, config).with_window(scheme.original_length)
    written, stock_table = settings.for_scheme(scheme, rotary, stock, config)
    state.record = Record(scheme, settings.read(config), written)
    parameters.attach(decoder, weights or parameters.fresh(decoder, scheme))
    if scheme.replaces_rope and not scheme.keeps_rope:
        rotary = rotary.without_rotation()
    if not scheme.is_identity(rotary.rope):
        tables = {kind: rope.table for kind, rope in rotary.ropes.items()}
        if isinstance(scheme, Static):
            tables[rotary.scaled_type] = stock_table or scheme.rope_table(rotary.rope)
        decoder.rotary_emb = Rotary(rotary, tables)
        state.hooks.append(KeptCache(model))
        if isinstance(scheme, ByQuery):
            hooks = routing.Router(decoder, scheme, rotary)
            state.hooks.append(decoder.register_forward_pre_hook(hooks.before, with_kwargs=True))
            state.hooks.append(decoder.register_forward_hook(hooks.after, with_kwargs=True))
            state.implementation = config._attn_implementation
            config._attn_implementation_internal = routing.NAME
    if isinstance(scheme, ByQuery):
        warning = routing.LengthWarning(config, scheme.target_length)
        state.hooks.append(decoder.rotary_emb.register_forward_pre_hook(warning, with_kwargs=True))
    settings.write(config, written, state.record)


def _remove(decoder: Any, state: State) -> None:
    if state.record is None:
        return
    while state.hooks:
        state.hooks.pop().remove()
    parameters.attach(decoder, None)
    if decoder.config._attn_implementation == routing.NAME:
        decoder.config._attn_implementation_internal = state.implementation
    settings.write(decoder.config, state.record.original)
    weight = next(decoder.parameters())
    if not weight.is_meta and any(buffer.is_meta for buffer in state.stock_rotary.buffers()):
        state.stock_rotary = type(state.stock_rotary)(copy.deepcopy(decoder.config))
    decoder.rotary_emb = state.stock_rotary
    if not weight.is_meta and not hasattr(state.stock_rotary, "_hf_hook"):
        state.stock_rotary.to(weight.device)
    state.record = None
