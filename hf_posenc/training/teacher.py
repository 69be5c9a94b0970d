"""Distillation: the model under ``auto``, without its adapter, teaches the adapter.

``auto`` reads far with no training, and no stock runtime has it. Its whole distribution over the
next token is also a far less noisy target than the one token that the text gives.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hf_posenc.errors import InputError
from hf_posenc.forward.loss import DistillationTarget, head_inputs
from hf_posenc.forward.tails import Prefix
from hf_posenc.patching.api import patched
from hf_posenc.patching.modes import evaluating
from hf_posenc.schemes.auto import Auto
from hf_posenc.training.batches import Example


class Teacher:
    """It uses the weights of the peft model that it teaches, and has a ``share`` of the loss.

    ``taught``, shaped like the targets, is false where the text alone teaches.
    """

    def __init__(self, model: Any, scheme: Auto, share: float) -> None:
        self._model, self._scheme, self._share = model, scheme, share
        self._prefix = Prefix(model)
        try:
            with self._in_charge():
                pass
        except ValueError as error:
            raise InputError(f"auto cannot teach here, so set distillation=0: {error}") from error

    @contextlib.contextmanager
    def _in_charge(self) -> Iterator[None]:
        model = self._model
        with (
            torch.no_grad(),
            evaluating(model),
            model.disable_adapter(),
            patched(model, self._scheme),
        ):
            yield

    def on_batch(self, inputs: Example, taught: torch.Tensor) -> DistillationTarget:
        with self._in_charge():
            return DistillationTarget(
                head_inputs(self._model, use_cache=False, **inputs), self._share * taught
            )

    def on_tail(
        self, ids: torch.Tensor, taught: torch.Tensor, *, first: bool
    ) -> DistillationTarget:
        """Teach the end of ``ids``. The ``first`` tail begins a new sequence."""
        if first:
            self._prefix = Prefix(self._model)
        with self._in_charge():
            return DistillationTarget(
                self._prefix.head_inputs(ids, taught.shape[1]), self._share * taught
            )
