"""``train``: check a recipe and its data, train, and evaluate the result."""

import contextlib
import gc
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.evaluation.api import evaluate
from hf_posenc.evaluation.running.models import EvaluatedModel
from hf_posenc.evaluation.tasks.plan import Plan
from hf_posenc.evaluation.tasks.settings import Settings
from hf_posenc.patching.api import describe, patch, saved_scheme, window_in_force
from hf_posenc.runs.devices import Placement, dtype_name
from hf_posenc.runs.folder import RunFolder, write_json, write_text
from hf_posenc.runs.progress import progress as progress_bar
from hf_posenc.saving.folders import load_outline, load_tokenizer
from hf_posenc.schemes import registry
from hf_posenc.schemes.auto import Auto
from hf_posenc.schemes.base import Scheme
from hf_posenc.training import card, weights
from hf_posenc.training.batches import Examples
from hf_posenc.training.recipe import Evaluation, Recipe
from hf_posenc.training.recipe_file import Overrides, as_yaml, read_recipe
from hf_posenc.training.teacher import Teacher
from hf_posenc.training.trainer import Journal, LongTrainer, arguments, last_checkpoint

FORMAT_VERSION = 1
_MOST_PASSES = 8


def train(
    recipe: checks.PathLike | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    text: checks.PathLike | None = None,
    text_column: str | None = None,
    out: checks.PathLike | None = None,
    dry_run: bool = False,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run a recipe, write the result to ``out``, and return ``training.json``.

    ``recipe`` is a YAML file, the name of a shipped one, or a mapping. ``overrides`` are such as
    ``["trainer.max_steps=10"]`` or ``{"trainer.max_steps": 10}``, and ``text`` replaces the
    recipe's sources. The same call resumes a killed run. A dry run loads no weights and writes
    nothing, and returns what the data holds. Each evaluation's results are under ``evaluations``.
    """
    checks.column_has_text(text_column, text)
    checked = read_recipe(recipe, overrides)
    if text is not None:
        source = {"text": text, "text_column": text_column}
        checked = read_recipe(checked.model_dump(), {"data.sources": [source]})
    if out is None and not dry_run:
        raise InputError("Give out, the folder for the result")
    placement = Placement.choose(device, dtype, None, attn_implementation)
    folder, is_main_process = RunFolder(out or "."), placement.processes.rank == 0
    if is_main_process and not dry_run:
        folder.check()
    for block in checked.eval:
        _settings(block, block.lengths or checked.max_length or 2)

    outline, tokenizer = load_outline(checked.model), load_tokenizer(checked.model)
    weights.check_weights(checked.weights, outline)
    scheme = describe(patch(outline, checked.scheme or registry.NONE))
    window = window_in_force(outline)
    reach = scheme.target_length if scheme else window
    target = checked.max_length or reach
    if target > reach:
        warnings.warn(
            f"method none leaves the model's positions and stated length at {reach:,}, though "
            f"the run trains up to {target:,}. Name a method to extend them.",
            stacklevel=2,
        )
    unshardable = checked.batches.kind == "tails" or checked.distillation
    if placement.processes.sharded and (unshardable or (scheme and scheme.replaces_rope)):
        raise InputError("FSDP takes no tails, distillation or encodings. Use plain processes.")
    if checked.distillation and saved_scheme(outline):
        warnings.warn(
            "distillation teaches under auto and with no adapter, so it may undo what the earlier "
            "stage has learnt. Consider distillation=0.",
            stacklevel=2,
        )
    tokenizer.model_max_length = max(tokenizer.model_max_length, target)
    examples, data = _examples(checked, tokenizer, window, target, placement.processes.count)
    lengths = [block.lengths or [window, target] for block in checked.eval]
    for block, own_lengths in zip(checked.eval, lengths, strict=True):
        settings = _settings(block, own_lengths)
        with _in_eval_block():
            Plan(settings, tokenizer, short_length=None, window=window)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "scheme": scheme and registry.to_dict(scheme),
        "window": window,
        "max_length": target,
        "dtype": dtype_name(placement.dtype),
        "processes": placement.processes.count,
        "data": data,
    }
    if dry_run:
        return summary

    with folder.claimed() if is_main_process else contextlib.nullcontext():
        if is_main_process:
            folder.pin(_pinned(checked, summary))
        own = scheme if checked.scheme else None
        shown = progress and is_main_process
        summary |= _trained(checked, own, examples, tokenizer, placement, folder, shown=shown)
        summary["evaluations"] = []
        # An evaluation may fail. It then neither holds back the result nor erases earlier scores.
        if is_main_process and not (folder.path / "training.json").exists():
            _write(checked, summary, folder)
        for number, (block, own_lengths) in enumerate(zip(checked.eval, lengths, strict=True), 1):
            keywords: dict[str, Any] = block.model_dump() | {"lengths": own_lengths}
            summary["evaluations"].append(
                evaluate(
                    _compared(checked, own, tokenizer, folder),
                    tokenizer,
                    methods=registry.NONE,
                    **keywords,
                    out=folder.path / f"eval-{number}",
                    device=device,
                    dtype=dtype,
                    attn_implementation=attn_implementation,
                    progress=progress,
                )
            )
        if is_main_process:
            _write(checked, summary, folder)
    return summary


def _write(recipe: Recipe, summary: dict[str, Any], folder: RunFolder) -> None:
    write_text(folder.path / "recipe.yaml", as_yaml(recipe))
    card.write_plot(summary, folder.path)
    card.write_card(recipe, summary, folder.path)
    write_json(folder.path / "training.json", summary)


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
) -> tuple[Examples, dict[str, Any]]:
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
                stacklevel=3,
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


def _pinned(recipe: Recipe, summary: dict[str, Any]) -> dict[str, Any]:
    """What decides the weights. The text counts by its tokens, so that it may be moved."""
    blocks = recipe.model_dump(include={"data", "batches", "weights", "trainer"})
    del blocks["data"]["sources"]
    return {
        "the command": "train",
        "model": recipe.model,
        "distillation": recipe.distillation,
        **{key: summary[key] for key in ("scheme", "max_length", "dtype", "processes")},
        **{f"{name}.{key}": v for name, block in blocks.items() for key, v in block.items()},
        "the hash of the text": summary["data"]["tokens_hash"],
    }


def _trained(
    recipe: Recipe,
    scheme: Scheme | None,
    examples: Examples,
    tokenizer: Any,
    placement: Placement,
    folder: RunFolder,
    *,
    shown: bool,
) -> dict[str, Any]:
    """Train and save, unless the folder says that this is done. Return the losses."""
    # No process reads the folder before the first has checked it.
    placement.processes.gather([])
    if done := [entry["finished"] for entry in folder.entries() if "finished" in entry]:
        return dict(done[-1])
    args, started = arguments(recipe, examples.tails, placement, folder.path), time.monotonic()
    if args.device.type == "cuda" and placement.device.index not in (None, args.device.index):
        raise InputError("Trainer takes the first GPU. Choose another with CUDA_VISIBLE_DEVICES.")
    transformers.set_seed(recipe.trainer.seed)
    model = weights.trainable(recipe.model, recipe.weights, placement)
    weights.train_encoding(patch(model, scheme or registry.NONE))
    teacher = None
    if scheme is not None and recipe.distillation:
        auto = Auto(max_length=scheme.max_length, original_length=scheme.original_length)
        teacher = Teacher(model, auto, recipe.distillation)
    trainer = LongTrainer(model, tokenizer, examples, args, teacher)
    step, checkpoint = last_checkpoint(folder)
    with progress_bar(args.max_steps - step, shown=shown) as advance:
        trainer.add_callback(Journal(folder, trainer.accelerator.wait_for_everyone, advance))
        trainer.train(resume_from_checkpoint=checkpoint)
    if examples.corpus.held_out:
        trainer.evaluate()
    trainer.save_model(str(folder.path))
    history = trainer.state.log_history
    held_out = {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
    found = {
        "losses": [entry["loss"] for entry in history if "loss" in entry],
        "held_out_losses": [list(pair) for pair in held_out.items()],
        "seconds": round(time.monotonic() - started),
        "resumed_from_step": step,
    }
    if args.should_save:
        folder.append(0, {"finished": found})
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()
    return found


def _compared(
    recipe: Recipe, scheme: Scheme | None, tokenizer: Any, folder: RunFolder
) -> dict[str, Any]:
    """Return the base, the patched and the trained model, which are loaded one at a time."""
    gc.collect()
    models: dict[str, Any] = {"base": recipe.model}
    if scheme is not None:
        outline = load_outline(recipe.model)
        models["patched"] = EvaluatedModel("patched", recipe.model, outline, tokenizer, scheme)
    return models | {"trained": str(folder.path)}
