"""``train``: check a recipe and its data, train, and evaluate the result."""

import contextlib
import gc
from collections.abc import Mapping
from typing import Any

import torch

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.evaluation.api import evaluate
from hf_posenc.evaluation.running.models import EvaluatedModel
from hf_posenc.patching.api import describe
from hf_posenc.runs.folder import RunFolder, write_json, write_text
from hf_posenc.saving.folders import load_outline
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme
from hf_posenc.training import card, running
from hf_posenc.training.arguments import choose_placement
from hf_posenc.training.hub import Repository
from hf_posenc.training.parallelism import restoring_environment
from hf_posenc.training.plan import TrainingPlan
from hf_posenc.training.recipe import Data, Recipe, Source
from hf_posenc.training.recipe_file import Overrides, as_yaml, read_recipe
from hf_posenc.training.summary import TrainingSummary


@restoring_environment()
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
) -> TrainingSummary:
    """Adapt a model to a position scheme by a recipe, and evaluate the result.

    Args:
        recipe: A YAML file, the name of a shipped recipe, or a mapping of the same keys.
        overrides: Such as ``["trainer.max_steps=10"]`` or ``{"trainer.max_steps": 10}``.
        text: A file, a folder, a glob pattern or a dataset, in place of the recipe's sources.
        text_column: The column of ``text`` to read, where it has none of the usual names.
        out: The folder for the result. The same call resumes a run that was killed or damaged.
        dry_run: Check everything, but load no weights and write nothing.
        device: Such as ``"cpu"`` or ``"cuda"``. By default the fastest.
        dtype: ``"float32"``, ``"bfloat16"`` or ``"float16"``. By default the recipe's, or else
            bfloat16 where that is fast.
        attn_implementation: transformers' attention back end, such as ``"sdpa"``.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of ``training.json``, a dict: the ``scheme``, what the ``data`` held, the
        estimated ``memory``, the ``losses`` and the ``evaluations``. A dry run has one ``example``
        in place of the last two.

    Raises:
        ValueError: The recipe, the data or the folder cannot be used, or the loss is not finite.
        OSError: The result cannot be written, or pushed to the hub.
    """
    checks.column_has_text(text_column, text)
    checked = read_recipe(recipe, overrides)
    if text is not None:
        checked = _with_text(checked, str(text), text_column)
    if out is None and not dry_run:
        raise InputError("Give `out`, the folder for the result")
    placement = choose_placement(checked.trainer, device, dtype, attn_implementation)
    folder, is_main_process = RunFolder(out or "."), placement.processes.rank == 0
    if is_main_process and not dry_run:
        folder.check()
    plan = TrainingPlan.of(checked, placement, folder.path)
    summary = plan.summary
    if dry_run:
        summary["example"] = plan.examples.first()
        return summary

    plan.parallelism.check_launched(placement.processes.count)
    with folder.claimed() if is_main_process else contextlib.nullcontext():
        repository = None
        if is_main_process:
            folder.pin(running.pinned(plan))
            if checked.trainer.passed_on.get("push_to_hub"):
                repository = Repository(checked.trainer, folder.path)
        shown = progress and is_main_process
        summary |= running.trained(plan, folder, repository, shown=shown)
        summary["evaluations"], scheme = [], plan.scheme
        if scheme and scheme.needs_probe and (scheme := describe(load_outline(folder.path))):
            summary["scheme"] = registry.to_dict(scheme)
        # An evaluation may fail. It then neither holds back the result nor erases earlier scores.
        if is_main_process and checked.eval and not (folder.path / "training.json").exists():
            _write(checked, summary, folder)
        blocks = zip(checked.eval, plan.eval_lengths, strict=True)
        for number, (block, lengths) in enumerate(blocks, 1):
            keywords: dict[str, Any] = block.model_dump() | {"lengths": lengths}
            summary["evaluations"].append(
                evaluate(
                    _compared(plan, scheme, folder),
                    plan.tokenizer,
                    methods=registry.NONE,
                    **keywords,
                    out=folder.path / f"eval-{number}",
                    device=device or ("cpu" if placement.device.type == "cpu" else None),
                    dtype=placement.dtype,
                    attn_implementation=attn_implementation,
                    progress=progress,
                )
            )
        if is_main_process:
            _write(checked, summary, folder)
        if repository:
            repository.push_result()
    return summary


def _with_text(recipe: Recipe, text: str, column: str | None) -> Recipe:
    if not text or column == "":
        raise InputError("The name of the text, or of its column, is empty")
    data: Data = recipe.data.model_copy(update={"sources": [Source(text=text, text_column=column)]})
    return recipe.model_copy(update={"data": data})


def _write(recipe: Recipe, summary: TrainingSummary, folder: RunFolder) -> None:
    write_text(folder.path / "recipe.yaml", as_yaml(recipe))
    card.write_plot(summary, folder.path)
    card.write_card(recipe, summary, folder.path)
    write_json(folder.path / "training.json", summary)


def _compared(plan: TrainingPlan, scheme: Scheme | None, folder: RunFolder) -> dict[str, Any]:
    """Return the base, the patched and the trained model, which are loaded one at a time."""
    gc.collect()
    name = plan.recipe.model
    models: dict[str, Any] = {"base": name}
    if scheme is not None:
        outline = load_outline(name)
        models["patched"] = EvaluatedModel("patched", name, outline, plan.tokenizer, scheme)
    return models | {"trained": str(folder.path)}
