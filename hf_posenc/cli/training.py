"""``hf-posenc train``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import hf_posenc
from hf_posenc.cli import evaluating, flags, printing

if TYPE_CHECKING:
    from hf_posenc.training.summary import Span, TrainingSummary

_MOST_SPANS, _MOST_CHARACTERS = 24, 600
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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the data and the memory, and stop.")
    ] = False,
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
    if dry_run:
        printing.say("The first sequence, with its scored text between \u00ab and \u00bb")
        printing.say(_marked(summary["example"]) + "\n")
        _show_memory(summary)
    for number, results in enumerate(summary.get("evaluations", []), 1):
        evaluating.show(results, out / f"eval-{number}")
        printing.say()
    for step, loss in summary.get("held_out_losses", [])[-1:]:
        printing.say(f"Held-out loss after {step} steps: {loss:.3f}")
    if not dry_run:
        printing.say(f"Wrote the result, its card and loss.png to {out}. Use hf_posenc.load.")


def _marked(spans: "list[Span]") -> str:
    """Return an example's text. Of much text, only the start and the end are shown."""
    parts = []
    for span in spans:
        text, half = span["text"], _MOST_CHARACTERS // 2
        if (extra := len(text) - _MOST_CHARACTERS) > 100:
            text = f"{text[:half]} [... {extra:,} characters ...] {text[-half:]}"
        parts.append(f"\u00ab{text}\u00bb" if span["scored"] else text)
    if (extra := len(parts) - _MOST_SPANS) > 0:
        parts[_MOST_SPANS:] = [f" [... {extra:,} more spans]"]
    return "".join(parts)


def _show_memory(summary: "TrainingSummary") -> None:
    sizes = summary["memory"]["parts"] | {"peak": summary["memory"]["total"]}
    unit, name = (2**30, "GiB") if sizes["peak"] >= 2**30 else (2**20, "MiB")
    devices = (
        f"each of {summary['processes']} devices" if summary["processes"] > 1 else "one device"
    )
    rows = [(part, f"{size / unit:.1f} {name}") for part, size in sizes.items()]
    printing.table(f"Estimated memory on {devices}, in {summary['dtype']}", ("", ""), rows)


def _data_rows(summary: "TrainingSummary") -> list[tuple[str, str]]:
    from hf_posenc.training.corpus import LEFT_OUT

    data = summary["data"]
    return [
        ("steps", f"{summary['steps']:,}"),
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
