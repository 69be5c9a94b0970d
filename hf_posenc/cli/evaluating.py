"""``hf-posenc eval``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hf_posenc
from hf_posenc.cli import flags, printing


def evaluate(
    models: Annotated[list[str], Argument(help="Hub ids, model folders or adapter folders.")],
    methods: Annotated[
        str, Option(help="Names from `hf-posenc methods`, as in none,yarn:beta_fast=16.")
    ] = "none,auto",
    tasks: Annotated[
        str | None,
        Option(
            help="From passkey, needle, multi-key, multi-value, variable-tracking, modus-ponens, "
            "syllogism, comparison, event-order, negation, coreference and perplexity; or "
            "retrieval, reasoning or all. Options go as in syllogism:hops=2:distractors=1.",
            show_default="passkey",
        ),
    ] = None,
    lengths: Annotated[
        str | None, Option(help="In tokens, as in 2k,4k.", show_default="1, 2 and 4 windows")
    ] = None,
    depths: Annotated[str, Option(help="Where a fact goes; 0 is the start.")] = "0.1,0.5,0.9",
    trials: Annotated[int, Option(help="Draws at each depth, and perplexity passages.")] = 3,
    max_length: Annotated[
        str | None, Option(help="The length to patch for.", show_default="the longest length")
    ] = None,
    original_length: flags.OriginalLength = None,
    text: flags.Text = None,
    text_column: flags.TextColumn = None,
    questions: Annotated[
        str | None, Option(help="A JSONL file with context, question and answers in each line.")
    ] = None,
    chat: Annotated[
        bool | None, Option(help="Use the chat template.", show_default="if there is one")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The longest answer.", show_default="by the task")
    ] = None,
    seed: flags.Seed = 0,
    out: Annotated[
        Path | None,
        Option(help="The folder to write to, or to resume in.", show_default="results/eval-N"),
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    device_map: flags.DeviceMap = None,
    attn_implementation: flags.Attention = None,
) -> None:
    """Find out how far models read and reason under each method."""
    from hf_posenc.runs.folder import free_name

    out = out or free_name(Path("results"), "eval")
    with printing.resumable(out):
        results = hf_posenc.evaluate(
            models,
            methods=methods,
            tasks=tasks,
            lengths=lengths,
            depths=depths,
            trials=trials,
            max_length=max_length,
            original_length=original_length,
            text=text,
            text_column=text_column,
            questions=questions,
            chat=chat,
            max_new_tokens=max_new_tokens,
            seed=seed,
            out=out,
            device=device,
            dtype=dtype,
            device_map=device_map,
            attn_implementation=attn_implementation,
        )
    if printing.is_main_process():
        show(results, out)


def show(results: dict[str, Any], out: Path) -> None:
    """Print a run's tables and its verdict."""
    from hf_posenc.evaluation.reporting import tables

    shown = [tables.task_table(results, *pair) for pair in tables.model_tasks(results)]
    for table in shown + tables.short_prompt_tables(results):
        printing.table(table.title, table.headings, table.rows)
    printing.say(f"Wrote report.html, results.json, results.csv and the plots to {out}\n")
    for line in results["notes"] + results["verdict"]:
        printing.say(line)
