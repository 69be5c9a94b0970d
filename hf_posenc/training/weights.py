"""Load a model for training, and choose the weights that move."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import BitsAndBytesConfig

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import parameters
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.runs.devices import Placement
from hf_posenc.saving.folders import load_outline
from hf_posenc.training.recipe import Weights


def check_weights(weights: Weights, outline: Any) -> None:
    """Refuse settings that cannot work, before any weights are loaded."""
    if weights.kind == "qlora" and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("QLoRA needs bitsandbytes: pip install 'hf-posenc[qlora]'")
    names = _linear_names(outline)
    for target in weights.targets:
        if (known := checks.known_name(target, names, "layer in weights.targets:")) != target:
            raise InputError(f"In weights.targets, write {target!r} as {known!r}")


def _linear_names(model: Any) -> list[str]:
    """The head is not among them: merged into a tied one, LoRA would change the embeddings."""
    head = model.get_output_embeddings()
    linear = (
        n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m is not head
    )
    return _last_parts(linear)


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def trainable(name: str, weights: Weights, placement: Placement) -> Any:
    """Return the model with its trainable weights in fp32. An adapter goes on training."""
    keywords: dict[str, Any] = {"dtype": torch.float32} if weights.kind == "full" else {}
    if weights.kind == "qlora":
        keywords["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=placement.dtype
        )
    # An adapter records its base by this name, which must hold from any folder.
    path = Path(name).expanduser()
    model = placement.load(path.resolve() if path.exists() else name, **keywords)
    adapted = isinstance(model, peft.PeftModel)
    if weights.kind == "full":
        model = (model.merge_and_unload() if adapted else model).requires_grad_()
    elif adapted:
        _check_same(model.active_peft_config, weights, name)
        model.set_requires_grad(model.active_adapter)
    else:
        model = peft.get_peft_model(model, _lora(weights, model))
    # A tower for images gets no gradients, and several processes would wait for them.
    used = {*find_decoder(model).parameters(), *model.get_output_embeddings().parameters()}
    for parameter in model.parameters():
        if parameter not in used:
            parameter.requires_grad_(False)
        elif parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def train_encoding(model: Any) -> None:
    """Let an encoding's own parameters move, which peft freezes with all else."""
    for parameter in parameters.values(parameters.held(find_decoder(model))).values():
        parameter.requires_grad_()


def _lora(weights: Weights, model: Any) -> peft.LoraConfig:
    embeddings = model.get_input_embeddings()
    whole = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if (weights.embeddings and module is embeddings)
        or (weights.norms and "Norm" in type(module).__name__)
    }
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=weights.rank,
        lora_alpha=weights.alpha,
        lora_dropout=weights.dropout,
        target_modules=weights.targets or "all-linear",
        modules_to_save=sorted(whole) or None,
        ensure_weight_tying=weights.embeddings and model.config.tie_word_embeddings,
    )


def _check_same(own: Any, weights: Weights, name: str) -> None:
    if not isinstance(own, peft.LoraConfig):
        raise InputError(f"{name} is no LoRA adapter. Export it, and train on the export.")
    outline = load_outline(name)
    either = _lora(Weights(embeddings=True, norms=True), outline).modules_to_save

    def settings(config: Any) -> dict[str, Any]:
        targets, whole = config.target_modules, _last_parts(config.modules_to_save or ())
        return {
            "rank": config.r,
            "alpha": config.lora_alpha,
            "dropout": config.lora_dropout,
            "embeddings and norms": [part for part in whole if part in either],
            "targets": _linear_names(outline) if isinstance(targets, str) else _last_parts(targets),
        }

    for key, value in settings(own).items():
        if value != settings(_lora(weights, outline))[key]:
            raise InputError(
                f"Training goes on with the adapter in {name}, which has {key}={value}. Give the "
                "same under weights, or export it and train on the export."
            )
