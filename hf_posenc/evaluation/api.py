"""``evaluate``: check everything, run the trials, and write what they show."""

import contextlib
import platform
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import hf_posenc
from hf_posenc.checks import PathLike
from hf_posenc.errors import InputError
from hf_posenc.evaluation.reporting import statistics
from hf_posenc.evaluation.reporting.statistics import Record
from hf_posenc.evaluation.reporting.verdict import verdict
from hf_posenc.evaluation.running.models import EvaluatedModel, choose_models, fingerprint
from hf_posenc.evaluation.running.runner import Runner
from hf_posenc.evaluation.tasks.plan import SHORT_TOKENS, Plan
from hf_posenc.evaluation.tasks.settings import Settings
from hf_posenc.lengths import doublings, parse_length
from hf_posenc.patching.api import patched, record_of, window_in_force
from hf_posenc.runs.devices import Placement, dtype_name
from hf_posenc.runs.folder import RunFolder
from hf_posenc.runs.progress import progress as progress_bar
from hf_posenc.saving.folders import hub_commit
from hf_posenc.schemes import registry, specs
from hf_posenc.schemes.base import Scheme

FORMAT_VERSION = 1
_PINNED = ("weights", "dtype", "scheme", "device", "attention")


def evaluate(
    model: Any,
    tokenizer: Any = None,
    *,
    methods: Any = None,
    tasks: Any = None,
    lengths: str | int | Sequence[int | str] | None = None,
    depths: str | float | Sequence[float] = (0.1, 0.5, 0.9),
    trials: int = 3,
    max_length: int | str | None = None,
    original_length: int | str | None = None,
    text: PathLike | None = None,
    text_column: str | None = None,
    questions: PathLike | None = None,
    chat: bool | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Measure how far models read and reason under each method, and return ``results.json``.

    ``model`` is a name, a folder or a loaded model, a list of those, or a mapping from labels to
    them. A loaded model runs where it is, and is left as it was. The other arguments are the flags
    of ``hf-posenc eval``; ``methods`` may also hold schemes, and ``tasks`` objects of your own.
    Files are written only if ``out`` is given, and the same call then resumes a killed run.
    """
    chosen = None if methods is None else specs.choose_methods(methods)
    target = None if max_length is None else parse_length(max_length, "max_length")
    window = None if original_length is None else parse_length(original_length, "original_length")
    placement = Placement.choose(device, dtype, device_map, attn_implementation)
    folder = None if out is None else RunFolder(out)
    is_main_process = placement.processes.rank == 0
    if folder and is_main_process:
        folder.check()
    subjects = choose_models(model, tokenizer)
    placed = any(value is not None for value in (device, dtype, device_map, attn_implementation))
    if placed and all(subject.preloaded for subject in subjects):
        raise InputError("A loaded model runs as it is. Give its name to set a device or a dtype.")
    chosen = chosen or specs.choose_methods(subjects[0].usual_methods())
    first = window or subjects[0].window
    settings = Settings.check(
        tasks=tasks,
        questions=questions,
        lengths=doublings(first, target or 4 * first) if lengths is None else lengths,
        depths=depths,
        trials=trials,
        seed=seed,
        chat=chat,
        max_new_tokens=max_new_tokens,
        source=text,
        column=text_column,
    )
    work = []
    for subject in subjects:
        own_window = window or subject.window
        compared = registry.NONE in chosen and len(chosen) > 1
        short = min(SHORT_TOKENS, own_window // 2) if compared else None
        plan = Plan(settings, subject.tokenizer, short_length=short, window=own_window)
        work.append(
            (subject, subject.schemes(chosen, target or settings.lengths[-1], window), plan)
        )
    stored = {
        "models": [subject.label for subject in subjects],
        "methods": list(chosen),
        "max_length": target,
        "original_length": window,
        **settings.to_dict(),
    }

    with folder.claimed() if folder and is_main_process else contextlib.nullcontext():
        if folder and is_main_process:
            prompts = {f"the prompts of {s.label}": plan.digest for s, _, plan in work}
            folder.pin({"the command": "eval"} | stored | prompts)
        runs, items = _run(work, placement, folder, shown=progress and is_main_process)
        sources = {
            "text": settings.text,
            "questions": None if questions is None else str(questions),
        }
        notes = list(dict.fromkeys(note for _, _, plan in work for note in plan.notes))
        notes += [note for subject, schemes, _ in work for note in _idle(subject, schemes)]
        results = _results(stored | sources, runs, items, notes)
        if folder and is_main_process:
            from hf_posenc.evaluation.reporting.report import write_outputs

            write_outputs(results, folder.path)
    return results


def _idle(subject: EvaluatedModel, schemes: dict[str, Scheme | None]) -> list[str]:
    """Name the methods that have nothing to extend, and so would seem to cost nothing."""
    return [
        f"{method} extends nothing on {subject.label}, since its target is inside the window of "
        f"{scheme.original_length:,}. Give longer lengths, or a larger max_length."
        for method, scheme in schemes.items()
        if scheme and not scheme.replaces_rope and scheme.scaling_factor == 1
    ]


def _run(
    work: list[tuple[EvaluatedModel, dict[str, Scheme | None], Plan]],
    placement: Placement,
    folder: RunFolder | None,
    *,
    shown: bool,
) -> tuple[list[Record], list[Record]]:
    runner, runs, items = Runner(folder, placement.processes), [], []
    total = sum(len(runner.share(s.label, m, plan)) for s, methods, plan in work for m in methods)
    with progress_bar(total, shown=shown) as advance:
        for subject, schemes, plan in work:
            with subject.loaded(placement) as model:
                own = [_describe(model, subject, name, schemes[name], plan) for name in schemes]
                if folder and placement.processes.rank == 0:
                    folder.pin(
                        {f"{r['model']}, {r['method']}, {k}": r[k] for r in own for k in _PINNED}
                    )
                # No process adds to the journal before the first has checked the folder.
                placement.processes.gather([])
                for method, scheme in schemes.items():
                    with patched(model, scheme or registry.NONE):
                        items += runner.run(model, subject.label, method, plan, advance)
                runs += own
            del model
    return runs, items


def _describe(
    model: Any, subject: EvaluatedModel, method: str, scheme: Scheme | None, plan: Plan
) -> Record:
    with patched(model, scheme or registry.NONE):
        record = record_of(model)
        return {
            "model": subject.label,
            "method": method,
            "scheme": record and registry.to_dict(record.scheme),
            "stock_loadable": record is None or not record.needs_plugin,
            "window": window_in_force(model),
            "mode": "chat" if plan.prompter.chat else "base",
            # A model does not remember its commit, and the caller may have asked for any.
            "revision": None if subject.preloaded else hub_commit(model.config.name_or_path),
            "weights": fingerprint(model),
            "dtype": dtype_name(model.dtype),
            "device": model.device.type,
            "attention": model.config.get_text_config()._attn_implementation,
        }


def _results(settings: Record, runs: list[Record], items: list[Record], notes: list[str]) -> Record:
    cells = statistics.cells(items)
    limits = statistics.bars(cells)
    return {
        "format_version": FORMAT_VERSION,
        "verdict": verdict(runs, items, limits),
        "notes": notes,
        "versions": {
            "hf_posenc": hf_posenc.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        },
        "settings": settings,
        "runs": runs,
        "effective_lengths": statistics.effective_lengths(items, limits),
        "short_prompts": statistics.short_prompt_changes(items),
        "cells": cells,
        "items": items,
    }
