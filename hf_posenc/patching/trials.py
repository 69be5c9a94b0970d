"""Try many schemes on one model and one cache, without patching it for each."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from hf_posenc.patching import parameters
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.patching.routing import Router
from hf_posenc.patching.state import record_in, state_of, switch
from hf_posenc.schemes.regions import RegionScheme
from hf_posenc.schemes.remapped import ReRope

UseScheme = Callable[[RegionScheme], None]


@contextlib.contextmanager
def trying(model: nn.Module, window: int, target: int) -> Iterator[Router]:
    """Route a model's attention inside a ``with`` block, and then restore its scheme.

    Args:
        model: The model, patched or not.
        window: Its window.
        target: The longest input, which is longer than the window.

    Returns:
        The router, whose ``use`` takes each resolved scheme in turn. Keys that are cached under one
        scheme serve the next, since the cache holds them as the model rotated them.
    """
    decoder = find_decoder(model)
    record, weights = record_in(decoder), parameters.held(decoder)
    sizes = {"max_length": target, "original_length": window, "neighbors": 1}
    switch(model, ReRope(factor=target / window, **sizes))  # type: ignore[arg-type]
    try:
        router = state_of(decoder).router
        assert router is not None
        yield router
    finally:
        switch(model, None if record is None else record.scheme, weights)
