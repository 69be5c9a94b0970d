"""Sentences on what kept a model from reading its prompts: memory, or a server."""

from hf_posenc.evaluation.reporting.statistics import where
from hf_posenc.evaluation.results import EMPTY, FAILED, OUT_OF_MEMORY, REFUSED, TRUNCATED, Record
from hf_posenc.evaluation.tasks.trial import FULL, NO_FILLER
from hf_posenc.lengths import format_length


def fault_lines(run: Record, name: str, items: list[Record]) -> list[str]:
    """Return the lines for one entry of ``runs``, which the verdict calls ``name``."""
    own, lines = where(items, model=run["model"], method=run["method"]), []
    if failed := where(own, condition=FULL, status=OUT_OF_MEMORY):
        lines.append(
            f"{name} ran out of memory at {format_length(min(i['length'] for i in failed))} "
            "tokens, so it may read further than this run shows."
        )
    if cut := where(own, status=TRUNCATED):
        longest = max(cut, key=lambda item: item["prompt_tokens"])
        lines.append(
            f"The server truncated {len(cut)} of {len(own)} prompts, from a length of "
            f"{min(item['prompt_tokens'] for item in cut):,} on: of {longest['prompt_tokens']:,} "
            f"tokens it read only {longest['server_prompt_tokens']:,}. "
            + (
                "It counts fewer tokens in the shortest prompts too, so check that it has this "
                "model's tokenizer."
                if where(cut, condition=NO_FILLER)
                else "Raise its context length, which is num_ctx in Ollama."
            )
        )
    if refused := where(own, status=REFUSED):
        shortest = min(refused, key=lambda item: item["prompt_tokens"])
        lines.append(
            f"The server refused {len(refused)} of {len(own)} prompts as too long, from "
            f"{shortest['prompt_tokens']:,} tokens on. It said: {shortest['error']}"
        )
    if empty := where(own, status=EMPTY):
        lines.append(f"{len(empty)} of the server's replies were empty, and count as wrong.")
    if failed := where(own, status=FAILED):
        lines.append(
            f"{len(failed)} of {len(own)} requests failed despite retries, and are not scored. "
            f"Resuming the run asks them again. The last error: {failed[-1]['error']}"
        )
    if any(item.get("server_prompt_tokens", 0) is None for item in own):
        lines.append(
            "The server does not report usage.prompt_tokens, so a truncated prompt goes unseen."
        )
    return lines
