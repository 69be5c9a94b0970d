"""Estimate the peak memory of a training step on each device, from the model's shapes alone.

It counts tensors: what autograd saves in each layer, and what the largest step makes beside that.
``benchmarks/memory_estimate.py`` sets it beside the measured peak.
"""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_posenc.forward.loss import CHUNK
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.schemes.base import Scheme
from hf_posenc.training.parallelism import Parallelism
from hf_posenc.training.recipe import Recipe
from hf_posenc.training.summary import MemoryEstimate

_FP32 = 4
_NF4 = 0.5 + _FP32 / 64
"""Four bits for each weight, and a scale for each block of 64."""
_OPTIMIZER_BYTES = {"adafactor": 0, "sgd": 0, "8bit": 2, "4bit": 1, "lion": 4, "rmsprop": 4}
"""The state of each weight, by a part of the optimizer's name. Any other has Adam's 8 bytes."""


@dataclass(frozen=True)
class _Shape:
    """A model's widths. ``queries`` and ``keys`` are those of all heads together."""

    layers: int
    heads: int
    hidden: int
    queries: int
    keys: int
    mlp: int
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "_Shape":
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        expert = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        return cls(
            layers=config.num_hidden_layers,
            heads=heads,
            hidden=config.hidden_size,
            queries=heads * head_dim,
            keys=(getattr(config, "num_key_value_heads", None) or heads) * head_dim,
            mlp=expert * (getattr(config, "num_experts_per_tok", None) or 1),
            vocabulary=config.vocab_size,
        )


def estimate(
    recipe: Recipe,
    scheme: Scheme | None,
    outline: PreTrainedModel,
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
        scheme: The scheme that it trains under, if any.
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
    # These are the tokens that one device runs with gradients at a time.
    tokens = min(recipe.batches.tail_length, length) if tails else batch * length
    tokens //= parallelism.cp_size
    # Under autocast, fp32 weights leave the residual stream in fp32.
    residual = shape.hidden * (_FP32 if recipe.weights.kind == "full" else size)
    saved = tokens * _saved_per_token(layer, shape, size, recipe)
    if eager:
        # The softmax is in fp32, and in half precision its result is saved once more.
        score_bytes = _FP32 if size == _FP32 else _FP32 + size
        saved += tokens * length * shape.heads * score_bytes
    if tails:
        # The cache of tails holds every head's keys under any scheme, as gradients pass through it.
        caches = 2 if recipe.distillation else 1
        parts["cache"] = caches * shape.layers * length * 2 * shape.keys * size
        if scheme is None or scheme.is_static:
            # With a mask, transformers repeats the keys and values for each query head.
            saved += length * size * (2 * shape.queries + tokens)
        else:
            # Our attention needs no mask, and saves about one more copy of the layer's cache.
            saved += length * size * 2 * shape.keys
    if parallelism.cp_size > 1:
        # All keys and values of one layer are gathered, and their gradients summed in fp32.
        parts["ring attention"] = 2 * shape.keys * (batch * length * size + 4 * tokens * _FP32)

    # With checkpointing a layer keeps only its input, and saves the rest when it runs again.
    kept = shape.layers * (tokens * residual if checkpointed else saved)
    backward = tokens * (2 * shape.mlp * size + 2 * residual) + (saved if checkpointed else 0)
    copies_of_logits = 4 if recipe.distillation else 3
    loss = min(tokens, CHUNK) * shape.vocabulary * _FP32 * copies_of_logits
    loss += tokens * (shape.hidden * _FP32 + 3 * residual)
    if outline.get_output_embeddings().weight.requires_grad:
        loss += shape.hidden * shape.vocabulary * _FP32
    # The loss and a layer's backward pass come one after the other. Later still, when the
    # activations are gone, the optimizer's step needs a copy of the weights that it updates.
    parts["activations"] = max(kept + max(backward, loss), parts["gradients"])
    found = {name: round(value) for name, value in parts.items()}
    # Each process loads all weights before they are sharded.
    loaded = round(parts["weights"] * parallelism.shards)
    return {"total": max(sum(found.values()), loaded), "parts": found}


def _weights(
    recipe: Recipe, outline: PreTrainedModel, layer: nn.Module, size: int, parallelism: Parallelism
) -> dict[str, float]:
    """Return the bytes that do not depend on the length."""
    trained = sum(p.numel() for p in outline.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in outline.parameters()) - trained
    weights: float = frozen * size + trained * _FP32
    if recipe.weights.kind == "qlora":
        layers = find_decoder(outline).layers.parameters()
        quantized = sum(p.numel() for p in layers if p.ndim == 2 and not p.requires_grad)
        weights -= quantized * (size - _NF4)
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
        if recipe.trainer.gradient_accumulation_steps > 1:
            whole += trained
        parts["gathered weights"] = whole * size
    elif size < _FP32:
        parts["weights cast by autocast"] = trained * size
    return parts


def _saved_per_token(layer: nn.Module, shape: _Shape, size: int, recipe: Recipe) -> int:
    """Return the bytes that one layer saves for the backward pass."""
    total = (2 * shape.queries + 2 * shape.keys + 3 * shape.mlp) * size
    inputs: dict[object, int] = {}
    for name, module in layer.named_modules():
        if "Norm" in type(module).__name__ and "modules_to_save" not in name:
            widths = {"q_norm": shape.queries, "k_norm": shape.keys}
            width = widths.get(name.split(".")[1] if "." in name else "", shape.hidden)
            # A norm saves its input in fp32, and the normalised input too if its weight trains.
            trains = recipe.weights.norms or recipe.weights.kind == "full"
            total += width * (_FP32 + size if trains else _FP32)
        elif any(getattr(module, "use_dora", {}).values()):
            total += 2 * module.out_features * size
        elif isinstance(module, nn.Linear) and module.weight.requires_grad and "lora_B" not in name:
            # Autocast and dropout give each linear layer a copy of its input. Otherwise the
            # projections of a block share one.
            drops = recipe.weights.dropout > 0
            key = name if drops or size < _FP32 else (name.partition(".")[0], module.in_features)
            inputs[key] = module.in_features * (size + _FP32 if drops else size)
    return total + sum(inputs.values())
