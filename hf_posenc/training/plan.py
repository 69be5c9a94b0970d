"""All that is known of a run before its weights are loaded: what ``--dry-run`` checks and shows."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_posenc.errors import InputError
from hf_posenc.evaluation.tasks.plan import Plan
from hf_posenc.evaluation.tasks.settings import Settings
from hf_posenc.patching.api import describe, patch, resolve, saved_scheme, window_in_force
from hf_posenc.runs.devices import Placement, dtype_name
from hf_posenc.saving.folders import load_outline, load_tokenizer
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme
from hf_posenc.training import memory, weights
from hf_posenc.training.arguments import check_optimizer, training_arguments
from hf_posenc.training.batches import Examples
from hf_posenc.training.parallelism import Parallelism
from hf_posenc.training.recipe import Evaluation, Recipe
from hf_posenc.training.summary import FORMAT_VERSION, DataSummary, TrainingSummary

_MOST_PASSES = 8


@dataclass(frozen=True)
class TrainingPlan:
    """A checked run. ``scheme`` is the resolved one, or None to train the model as it was saved."""

    recipe: Recipe
    scheme: Scheme | None
    tokenizer: Any
    examples: Examples
    placement: Placement
    parallelism: Parallelism
    arguments: TrainingArguments
    eval_lengths: list[Any]
    summary: TrainingSummary

    @classmethod
    def of(cls, recipe: Recipe, placement: Placement, out: Path) -> "TrainingPlan":
        """Check a recipe against its model and its data.

        Raises:
            InputError: The run cannot work.
        """
        for block in recipe.eval:
            _settings(block, block.lengths or recipe.max_length or 2)
        parallelism = Parallelism.of(recipe, placement)
        outline, tokenizer = load_outline(recipe.model), load_tokenizer(recipe.model)
        adapted = weights.trainable_outline(recipe.model, recipe.weights)
        scheme = describe(patch(outline, recipe.scheme or registry.NONE))
        window = window_in_force(outline)
        target = _target(recipe, scheme.target_length if scheme else window)
        parallelism.check(recipe, scheme, outline, placement.attn_implementation)
        if recipe.distillation and saved_scheme(outline):
            warnings.warn(
                "distillation teaches under self-extend and with no adapter, so it may undo what "
                "the earlier stage has learnt. Consider distillation=0.",
                stacklevel=3,
            )
        tokenizer.model_max_length = max(tokenizer.model_max_length, target)
        examples, data = _examples(recipe, tokenizer, window, target, parallelism.dp_size)
        lengths = [block.lengths or [window, target] for block in recipe.eval]
        for block, own_lengths in zip(recipe.eval, lengths, strict=True):
            settings = _settings(block, own_lengths)
            with _in_eval_block():
                Plan(settings, tokenizer, short_length=None, window=window)
        arguments = training_arguments(recipe.trainer, examples, placement, parallelism, out)
        check_optimizer(arguments, adapted)
        needed = memory.estimate(
            *(recipe, adapted, data["longest"], placement.dtype, parallelism),
            eager=placement.attn_implementation == "eager",
            checkpointed=recipe.trainer.gradient_checkpointing
            or (parallelism.fsdp and _fsdp_checkpoints(arguments)),
        )
        _warn_if_too_large(needed["total"], placement.device)
        summary: TrainingSummary = {
            "format_version": FORMAT_VERSION,
            "scheme": registry.to_dict(scheme) if scheme else None,
            "window": window,
            "max_length": target,
            "dtype": dtype_name(placement.dtype),
            "processes": parallelism.devices,
            "steps": examples.steps,
            "data": data,
            "memory": needed,
        }
        own = scheme if recipe.scheme else None
        if recipe.scheme and recipe.scheme.needs_probe:
            # The outline has no weights, so the probe waits for the model itself.
            own = resolve(outline, recipe.scheme)[0]
        return cls(
            recipe, own, tokenizer, examples, placement, parallelism, arguments, lengths, summary
        )


def _target(recipe: Recipe, reach: int) -> int:
    if (target := recipe.max_length or reach) > reach:
        warnings.warn(
            f"method none leaves the model's positions and stated length at {reach:,}, though "
            f"the run trains up to {target:,}. Name a method to extend them.",
            stacklevel=4,
        )
    return target


def _fsdp_checkpoints(arguments: TrainingArguments) -> bool:
    launched = parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")
    return bool((arguments.fsdp_plugin_args or {}).get("activation_checkpointing", launched))


def _warn_if_too_large(needed: int, device: torch.device) -> None:
    if device.type != "cuda":
        return
    if needed > (has := torch.cuda.get_device_properties(device).total_memory):
        warnings.warn(
            f"A step needs about {needed / 2**30:.0f} GiB on each device, and {device} has "
            f"{has / 2**30:.0f} GiB",
            stacklevel=4,
        )


def _settings(block: Evaluation, lengths: Any) -> Settings:
    given = block.model_dump(exclude={"text", "text_column", "lengths"})
    with _in_eval_block():
        return Settings.check(**given, lengths=lengths, source=block.text, column=block.text_column)


@contextlib.contextmanager
def _in_eval_block() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).replace("as `text`.", "as eval.text=PATH.")
        raise InputError(f"In the recipe's eval block: {cause}") from error


def _examples(
    recipe: Recipe, tokenizer: Any, window: int, target: int, processes: int
) -> tuple[Examples, DataSummary]:
    length = recipe.batches.length or (min(window, target) if recipe.batches.kind == "pose" else 0)
    if length > target:
        raise InputError(f"batches.length={length} is above max_length={target}")
    examples = Examples(recipe, tokenizer, length or target, target, processes)
    data = examples.summary()
    for source in data["sources"]:
        if (passes := source["drawn"] / source["sequences"]) > _MOST_PASSES:
            warnings.warn(
                f"The run goes {passes:.0f} times through {source['text']}, and may learn it by "
                "heart. Give more as `text`, or take fewer steps.",
                stacklevel=4,
            )
    extends = recipe.scheme is not None and not recipe.scheme.replaces_rope
    if extends and data["largest_position"] < window:
        way = "Use longer documents, data.join=true or batches.kind=pose"
        if data["longest"] > window:
            way = "The first tails lie inside it, so take more steps or fewer batches.tails"
        raise InputError(
            f"No position passes the window of {window}: the largest is "
            f"{data['largest_position']}, so this run would extend nothing. {way}; or use "
            "method=none to train inside the window."
        )
    return examples, data
