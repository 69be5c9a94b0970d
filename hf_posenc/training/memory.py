"""Estimate the peak memory of a training step on each device, from the model's shapes alone.

It counts tensors: what autograd saves in each layer, and what the largest step makes beside that.
``benchmarks/memory_estimate.py`` sets it beside the measured peak.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_posenc.forward.loss import CHUNK
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.training.parallelism import Parallelism
from hf_posenc.training.recipe import Recipe
from hf_posenc.training.summary import MemoryEstimate

_FP32 = 4
_NF4 = 0.5 + _FP32 / 64
"""Four bits for each weight, and a scale for each block of 64."""
_OPTIMIZER_BYTES = {"adafactor": 0, "sgd": 0, "8bit": 2, "4bit": 1, "lion": 4, "rmsprop": 4}


@dataclass(frozen=True)
class _Shape:
    """A model's widths. ``queries`` and ``keys`` are those of all heads together."""

    layers: int
    hidden: int
    queries: int
    keys: int
    mlp: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "_Shape":
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        expert = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        return cls(
            config.num_hidden_layers,
            config.hidden_size,
            heads * head_dim,
            (getattr(config, "num_key_value_heads", None) or heads) * head_dim,
            expert * (getattr(config, "num_experts_per_tok", None) or 1),
            config.vocab_size,
        )


def estimate(
    recipe: Recipe,
    outline: Any,
    length: int,
    dtype: torch.dtype,
    parallelism: Parallelism,
    *,
    eager: bool = False,
    checkpointed: bool = False,
) -> MemoryEstimate:
    """Return the bytes that a step needs on each device at its peak.

    Args:
        recipe: The run's recipe.
        outline: The model with its adapter, on the meta device.
        length: The tokens in the longest sequence.
        dtype: The dtype that the model computes in.
        parallelism: How the weights and the sequences are split.
        eager: Whether attention makes its whole matrix of scores.
        checkpointed: Whether layers are run again in the backward pass.
    """
    shape, size = _Shape.of(outline.config.get_text_config()), dtype.itemsize
    layer = find_decoder(outline).layers[-1]
    parts = _weights(recipe, outline, layer, size, parallelism)

    tails, batch = recipe.batches.kind == "tails", recipe.trainer.per_device_train_batch_size
    tokens = min(recipe.batches.tail_length, length) if tails else batch * length
    tokens //= parallelism.cp_size
    # Under autocast, fp32 weights leave the residual stream in fp32.
    residual = shape.hidden * (_FP32 if recipe.weights.kind == "full" else size)
    saved = tokens * _saved_per_token(layer, shape, size, recipe)
    if eager:
        heads = outline.config.get_text_config().num_attention_heads
        saved += tokens * length * heads * (_FP32 + size * (size < _FP32))
    if tails:
        # With a mask, transformers repeats the keys and values for each query head.
        saved += length * size * (2 * shape.queries + tokens)
        parts["cache"] = (
            (1 + bool(recipe.distillation)) * shape.layers * length * 2 * shape.keys * size
        )
    if parallelism.cp_size > 1:
        # All keys and values of one layer are gathered, and their gradients summed in fp32.
        parts["ring attention"] = 2 * shape.keys * (batch * length * size + 4 * tokens * _FP32)
    kept = shape.layers * (tokens * residual if checkpointed else saved)
    backward = checkpointed * saved + tokens * (2 * shape.mlp * size + 2 * residual)
    # The loss and a layer's backward pass come one after the other.
    logits = min(tokens, CHUNK) * shape.vocabulary * _FP32 * (3 + bool(recipe.distillation))
    loss = logits + tokens * (shape.hidden * _FP32 + 3 * residual)
    if outline.get_output_embeddings().weight.requires_grad:
        loss += shape.hidden * shape.vocabulary * _FP32
    parts["activations"] = kept + max(backward, loss)
    # The optimizer's step needs a copy of the weights that it updates, when activations are gone.
    parts["activations"] = max(parts["activations"], parts["gradients"])
    found = {name: round(value) for name, value in parts.items()}
    # Each process loads all weights before they are sharded.
    loaded = round(parts["weights"] * parallelism.shards)
    return {"total": max(sum(found.values()), loaded), "parts": found}


def _weights(
    recipe: Recipe, outline: Any, layer: nn.Module, size: int, parallelism: Parallelism
) -> dict[str, float]:
    """Return the bytes that do not depend on the length."""
    trained = sum(p.numel() for p in outline.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in outline.parameters()) - trained
    weights: float = frozen * size + trained * _FP32
    if recipe.weights.kind == "qlora":
        layers = find_decoder(outline).layers.parameters()
        weights -= sum(p.numel() for p in layers if p.ndim == 2 and not p.requires_grad) * (
            size - _NF4
        )
    state = next((n for key, n in _OPTIMIZER_BYTES.items() if key in recipe.trainer.optim), 8)
    shards = parallelism.shards
    parts = {
        "weights": weights / shards,
        "gradients": trained * _FP32 / shards,
        "optimizer": trained * state / shards,
    }
    if shards > 1:
        # Two layers and the two embeddings are whole at a time, and so are accumulated gradients.
        whole = 2 * sum(p.numel() for p in layer.parameters())
        whole += 2 * outline.get_output_embeddings().weight.numel()
        accumulates = recipe.trainer.gradient_accumulation_steps > 1
        parts["gathered weights"] = (whole + accumulates * trained) * size
    elif size < _FP32:
        parts["weights cast by autocast"] = trained * size
    return parts


def _saved_per_token(layer: nn.Module, shape: _Shape, size: int, recipe: Recipe) -> int:
    """Return the bytes that one layer saves for the backward pass."""
    total = (2 * shape.queries + 2 * shape.keys + 3 * shape.mlp) * size
    inputs: dict[object, int] = {}
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__ and "modules_to_save" not in name:
            width = {"q_norm": shape.queries, "k_norm": shape.keys}.get(
                name.split(".")[1] if "." in name else "", shape.hidden
            )
            total += width * (
                _FP32 + size * (recipe.weights.norms or recipe.weights.kind == "full")
            )
        elif any(getattr(module, "use_dora", {}).values()):
            total += 2 * module.out_features * size
        elif isinstance(module, nn.Linear) and module.weight.requires_grad and "lora_B" not in name:
            # Autocast and dropout give each linear layer a copy of its input. Otherwise the
            # projections of a block share one.
            copied = size < _FP32 or recipe.weights.dropout > 0
            key = name if copied else (name.partition(".")[0], module.in_features)
            inputs[key] = module.in_features * (size + _FP32 * (recipe.weights.dropout > 0))
    return total + sum(inputs.values())
