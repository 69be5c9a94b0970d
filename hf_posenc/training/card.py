"""The loss plot and the model card of a finished run."""

import re
from pathlib import Path

from omegaconf import OmegaConf

from hf_posenc.evaluation.reporting import tables
from hf_posenc.evaluation.results import Results
from hf_posenc.runs import plots
from hf_posenc.runs.folder import write_text
from hf_posenc.schemes.registry import scheme_classes
from hf_posenc.training.recipe import Recipe
from hf_posenc.training.recipe_file import as_yaml
from hf_posenc.training.summary import TrainingSummary


def write_plot(summary: TrainingSummary, folder: Path) -> None:
    """Draw the loss of each step, its running mean, and the held-out loss."""
    losses = summary["losses"]
    steps, width = range(1, len(losses) + 1), max(len(losses) // 10, 1)
    means = [sum(last := losses[max(n - width, 0) : n]) / len(last) for n in steps]
    with plots.drawing(1, 1, (5.5, 3.2)) as (figure, grid):
        axes = grid[0, 0]
        axes.plot(steps, losses, color="C0", alpha=0.3, marker=".", label="each step")
        axes.plot(steps, means, color="C0", label=f"mean of {width}")
        if held := summary["held_out_losses"]:
            axes.plot(*zip(*held, strict=True), color="C1", marker="o", label="held out")
        axes.set(xlabel="step", ylabel="loss in nats")
        axes.legend()
        (folder / "loss.png").write_bytes(plots.png(figure))


def _fenced(text: str, language: str = "text") -> str:
    """Return a block that the users' own text cannot break out of."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _scores(results: Results) -> str:
    lines = []
    for table in (tables.task_table(results, *pair) for pair in tables.model_tasks(results)):
        cells = zip(table.headings[1:], table.rows[0][1:], strict=True)
        lines += [table.title, "  " + "; ".join(f"{h}: {' '.join(c.split())}" for h, c in cells)]
    return _fenced("\n".join([*lines, "", *results["verdict"]]))


def write_card(recipe: Recipe, summary: TrainingSummary, folder: Path) -> None:
    """Say what was trained, how to load it, and what the evaluations found."""
    adapter, data = recipe.weights.kind != "full", summary["data"]
    scheme = summary["scheme"]
    static = not scheme or (
        scheme_classes()[scheme["method"]].is_static and not scheme.get("start_tokens")
    )
    header = {"library_name": "peft" if adapter else "transformers", "tags": ["hf_posenc"]}
    if not Path(recipe.model).expanduser().exists():
        header["base_model"] = recipe.model
    parts = [
        f"---\n{OmegaConf.to_yaml(header)}---",
        f"# {'An adapter' if adapter else 'A model'} for {summary['max_length']:,} tokens",
        f"Trained with hf_posenc under `{recipe.method}`, from a window of {summary['window']:,}: "
        f"{len(summary['losses']):,} steps on {data['tokens']:,} tokens, up to position "
        f"{data['largest_position']:,}.",
        "## Loading",
        "Use `hf_posenc.load(folder)`."
        + " peft and `from_pretrained` ignore the position scheme in `hf_posenc.json`: with them "
        "the model runs, on the wrong positions."
        * bool(adapter and scheme)
        + " `hf-posenc export` writes a checkpoint that needs no plugin." * static,
        "## Evaluation",
        *([_scores(results) for results in summary["evaluations"]] or ["None was run."]),
        "## Training",
        "![The loss at each step](loss.png)",
        _fenced(as_yaml(recipe), "yaml"),
    ]
    write_text(folder / "README.md", "\n\n".join(parts) + "\n")
