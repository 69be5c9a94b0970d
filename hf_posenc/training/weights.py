"""Load a model for training, and choose the weights that move."""

import importlib.util
import re
import warnings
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

ALL_LINEAR = "all-linear"


def trainable_outline(name: str, weights: Weights) -> Any:
    """Return the model as ``trainable`` will, but on the meta device, with no weights loaded.

    Raises:
        InputError: The settings cannot work on this model.
    """
    outline = load_outline(name)
    if weights.kind == "qlora" and importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("QLoRA needs bitsandbytes: pip install 'hf-posenc[qlora]'")
    names = _linear_names(outline)
    for target in weights.targets:
        if target.isidentifier() and target not in names:
            known = checks.known_name(target, names, "layer in weights.targets:")
            raise InputError(f"In weights.targets, write {target!r} as {known!r}")
    for key, patterns in _patterns(weights).items():
        for pattern in patterns:
            if not any(_matches(pattern, module) for module, _ in outline.named_modules()):
                raise InputError(f"{pattern!r} in weights.{key} matches no layer of this model")
    if weights.kind == "full":
        return outline
    try:
        config = _lora(weights, outline)
        # The other initialisations read the weights.
        config.init_lora_weights = True
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            adapted = peft.get_peft_model(outline, config)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(
            f"peft refuses the options under weights: {str(error).splitlines()[0]}"
        ) from error
    layers = [m for m in adapted.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    if config.lora_bias and any(getattr(m.base_layer, "bias", None) is None for m in layers):
        raise InputError("weights.lora_bias is refused: a layer with no bias cannot merge it")
    if isinstance(adapted.get_output_embeddings(), peft.tuners.lora.LoraLayer):
        raise InputError("weights.targets matches the output head, which cannot be a target")
    return adapted


def _patterns(weights: Weights) -> dict[str, list[str]]:
    """Return the names of layers that peft would pass over in silence if they matched nothing."""
    keys = ("modules_to_save", "rank_pattern", "alpha_pattern")
    found = {key: list(weights.passed_on.get(key, ())) for key in keys}
    return found | {"targets": [name for name in weights.targets if name != ALL_LINEAR]}


def _matches(pattern: str, module: str) -> bool:
    try:
        return module.endswith(pattern) or bool(re.fullmatch(rf"(.*\.)?({pattern})", module))
    except re.error as error:
        raise InputError(f"{pattern!r} under weights is no regular expression: {error}") from error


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
    given, targets = weights.passed_on, weights.targets or [ALL_LINEAR]
    whole |= set(given.pop("modules_to_save", ()))
    if "runtime_config" in given:
        given["runtime_config"] = peft.LoraRuntimeConfig(**given["runtime_config"])
    # peft takes one string for a regular expression, and a list for the ends of names.
    is_pattern = len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0])
    usual = {
        "task_type": "CAUSAL_LM",
        "ensure_weight_tying": weights.embeddings and model.config.tie_word_embeddings,
    }
    return peft.LoraConfig(
        r=weights.rank,
        lora_alpha=weights.alpha,
        lora_dropout=weights.dropout,
        target_modules=targets[0] if is_pattern else targets,
        modules_to_save=sorted(whole) or None,
        **usual | given,
    )


def _target_names(targets: Any, outline: Any) -> Any:
    if targets == ALL_LINEAR:
        return _linear_names(outline)
    return targets if isinstance(targets, str) else _last_parts(targets)


def _check_same(own: Any, weights: Weights, name: str) -> None:
    if not isinstance(own, peft.LoraConfig):
        raise InputError(f"{name} is no LoRA adapter. Export it, and train on the export.")
    outline = load_outline(name)
    either = _lora(Weights(embeddings=True, norms=True), outline).modules_to_save

    given = weights.passed_on.keys() - {"modules_to_save", "runtime_config"}
    either += _last_parts(weights.passed_on.get("modules_to_save", ()))

    def settings(config: Any) -> dict[str, Any]:
        targets, whole = config.target_modules, _last_parts(config.modules_to_save or ())
        return {
            "rank": config.r,
            "alpha": config.lora_alpha,
            "dropout": config.lora_dropout,
            "embeddings and norms": [part for part in whole if part in either],
            "targets": _target_names(targets, outline),
            **{key: getattr(config, key) for key in sorted(given)},
        }

    for key, value in settings(own).items():
        if value != settings(_lora(weights, outline))[key]:
            raise InputError(
                f"Training goes on with the adapter in {name}, which has {key}={value}. Give the "
                "same under weights, or export it and train on the export."
            )
