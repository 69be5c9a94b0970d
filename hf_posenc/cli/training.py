"""``hf-posenc train``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hf_posenc
from hf_posenc.cli import evaluating, flags, printing

_SOURCE = {
    True: "{text}: {drawn:,} sequences drawn from {sequences:,}",
    False: "{text}: {drawn:,} sequences drawn from its first {sequences:,}; the rest is not read",
}


def train(
    recipe: Annotated[str, Argument(help="A YAML file, or a shipped recipe such as smoke.")],
    overrides: Annotated[list[str] | None, Argument(help="Such as trainer.max_steps=10.")] = None,
    text: flags.Text = None,
    text_column: flags.TextColumn = None,
    out: Annotated[
        Path | None,
        Option(help="The folder to write to, or to resume in.", show_default="results/train-N"),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the data, and stop.")] = False,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    attn_implementation: flags.Attention = None,
) -> None:
    """Adapt a model to a new length by a recipe."""
    from hf_posenc.runs.folder import free_name

    out = out or free_name(Path("results"), "train")
    with printing.resumable(out):
        summary = hf_posenc.train(
            recipe,
            overrides or (),
            text=text,
            text_column=text_column,
            out=out,
            dry_run=dry_run,
            device=device,
            dtype=dtype,
            attn_implementation=attn_implementation,
        )
    if not printing.is_main_process():
        return
    printing.table("Data", ("", ""), _data_rows(summary))
    for number, results in enumerate(summary.get("evaluations", []), 1):
        evaluating.show(results, out / f"eval-{number}")
        printing.say()
    for step, loss in summary.get("held_out_losses", [])[-1:]:
        printing.say(f"Held-out loss after {step} steps: {loss:.3f}")
    if not dry_run:
        printing.say(f"Wrote the result, its card and loss.png to {out}. Use hf_posenc.load.")


def _data_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    from hf_posenc.training.corpus import LEFT_OUT

    data = summary["data"]
    return [
        ("sequences", "{sequences:,}, and {held_out_sequences:,} held out".format(**data)),
        ("lengths", "{shortest:,} to {longest:,} tokens, median {median:,}".format(**data)),
        ("largest position", f"{data['largest_position']:,}; the window is {summary['window']:,}"),
        ("tokens", "{tokens:,}, with a loss on {scored_tokens:,}".format(**data)),
        *(("source", _SOURCE[s["read_whole"]].format(**s)) for s in data["sources"]),
        *(
            ("left out", f"{count:,} {LEFT_OUT[cause]}")
            for cause, count in data["left_out"].items()
        ),
    ]
