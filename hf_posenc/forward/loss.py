"""A model's loss, with no tensor of length x vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hf_posenc.errors import InputError

UNSCORED = -100
CHUNK = 512


@dataclass(frozen=True, eq=False)
class DistillationTarget:
    """A teacher's final hidden states, ``[batch, seq, hidden]``, which pass through the student's
    head, and the weight of the distillation loss at each token, ``[batch, seq]``."""

    hidden_states: Tensor
    weights: Tensor


def head_inputs(model: Any, **inputs: Any) -> Tensor:
    """Run the model, and return its final hidden states, ``[batch, seq, hidden]``."""
    found: list[Tensor] = []

    def before(_head: Any, args: tuple[Tensor]) -> Tensor:
        found.append(args[0])
        return args[0][:, -1:]

    with model.get_output_embeddings().register_forward_pre_hook(before):
        model(**inputs)
    return found[0]


def token_losses(
    model: Any,
    targets: Tensor,
    *,
    through: Any = None,
    distillation: DistillationTarget | None = None,
    label_smoothing: float = 0,
    **inputs: Any,
) -> Tensor:
    """Return the cross-entropy of each scored token, ``[N]``.

    The whole model is called, so that autocast and distributed hooks run. Its head is shown one
    token; the others pass through it here, a chunk at a time, and their logits are made again in
    the backward pass.

    Args:
        model: A causal language model, with or without an adapter.
        targets: ``[batch, seq]``: the token that follows each input, or -100 for no loss.
        through: The wrapper to call in place of ``model``, such as ``DistributedDataParallel``.
        distillation: It changes only the gradient, so the losses of two runs can be compared.
        label_smoothing: As in ``torch.nn.functional.cross_entropy``.
        **inputs: The model's inputs, with no labels.

    Raises:
        InputError: The model changes its logits after the head in an unknown way.
    """
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    losses: list[Tensor] = []
    raw: list[Tensor] = []

    def logits_of(hidden: Tensor) -> Tensor:
        return _scaled_and_capped(head.forward(hidden), config).float()

    def chunk_losses(hidden: Tensor, labels: Tensor, *teacher: Tensor) -> Tensor:
        log_probs = logits_of(hidden).log_softmax(-1)
        own = functional.nll_loss(log_probs, labels.to(log_probs.device), reduction="none")
        if label_smoothing:
            own = own.lerp(-log_probs.mean(-1), label_smoothing)
        if not teacher:
            return own
        states, weights = teacher
        mixed = own.lerp(-(logits_of(states).softmax(-1) * log_probs).sum(-1), weights.to(own))
        return own.detach() + (mixed - mixed.detach())

    def before(_head: Any, args: tuple[Tensor]) -> Tensor:
        whole = (
            args[0],
            targets,
            *([distillation.hidden_states, distillation.weights] if distillation else []),
        )
        hidden, *others = (x[(targets != UNSCORED).to(x.device)] for x in whole)
        for chunk in zip(*(x.split(CHUNK) for x in (hidden, *others)), strict=True):
            if len(hidden) > CHUNK and torch.is_grad_enabled():
                losses.append(checkpoint(chunk_losses, *chunk, use_reentrant=False))
            else:
                losses.append(chunk_losses(*chunk))
        return args[0][:, -1:]

    with (
        head.register_forward_pre_hook(before),
        head.register_forward_hook(lambda _head, _args, output: raw.append(output)),
    ):
        logits = (model if through is None else through)(**inputs).logits
    ours = _scaled_and_capped(raw[0], config).to(logits) if len(raw) == 1 else None
    if ours is None or not torch.allclose(ours, logits, 0.02, 0.02, equal_nan=True):
        raise InputError(
            f"{config.model_type} changes its logits after the head in a way that the chunked "
            "loss does not know"
        )
    # A sharded model gathers its weights for the backward pass when that reaches its output.
    return torch.cat(losses) + 0 * logits[0, 0, 0].float().to(losses[0].device)


def _scaled_and_capped(logits: Tensor, config: Any) -> Tensor:
    """Apply the scale or the soft cap that some families put after their head."""
    if (scale := getattr(config, "logit_scale", None)) is not None:
        logits = logits * scale
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
        logits = (logits / cap).tanh() * cap
    return logits
