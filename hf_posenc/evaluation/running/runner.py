"""Run one model's trials under each method, with a journal that survives a kill."""

import gc
import json
from collections.abc import Callable
from typing import Any

from hf_posenc.evaluation.reporting.statistics import Record
from hf_posenc.evaluation.running.local import OUT_OF_MEMORY, Answerer
from hf_posenc.evaluation.tasks.plan import Plan, Trial
from hf_posenc.runs.devices import Processes, out_of_memory
from hf_posenc.runs.folder import RunFolder

_KEY = ("model", "method", "task", "condition", "length", "depth", "index")


def _key(record: Record) -> str:
    return json.dumps([record[name] for name in _KEY])


class Runner:
    """Shares trials out among the processes, and skips those that the folder already holds."""

    def __init__(self, folder: RunFolder | None, processes: Processes) -> None:
        self._folder, self._processes = folder, processes
        entries = processes.gather(folder.entries() if folder and processes.rank == 0 else [])
        # What ran out of memory is tried again.
        self._done = {_key(e): e for e in entries if e["status"] != OUT_OF_MEMORY}

    def share(self, model: str, method: str, plan: Plan) -> list[Trial]:
        """Return the trials that this process has yet to run."""
        names = {"model": model, "method": method}
        left = [trial for trial in plan.trials if _key(names | trial.key) not in self._done]
        return left[self._processes.rank :: self._processes.count]

    def run(
        self, model: Any, label: str, method: str, plan: Plan, advance: Callable[[str], None]
    ) -> list[Record]:
        """Return the records of all trials, on every process."""
        names = {"model": label, "method": method}
        answerer, too_large, records = Answerer(model, plan.prompter), set(), []
        for trial in self.share(label, method, plan):
            cell = (trial.task, trial.condition, trial.length)
            outcome = None if cell in too_large else _attempt(answerer, trial)
            if outcome is None:
                too_large.add(cell)
            records.append(names | _question(trial) | (outcome or {"status": OUT_OF_MEMORY}))
            if self._folder is not None:
                self._folder.append(self._processes.rank, records[-1])
            advance(f"{method}, {trial.task}, {len(trial.prompt.ids):,} tokens")
        found = self._done | {_key(record): record for record in self._processes.gather(records)}
        return [found[_key(names | trial.key)] for trial in plan.in_order]


def _attempt(answerer: Answerer, trial: Trial) -> Record | None:
    try:
        return answerer.answer(trial)
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
    answerer.forget()
    gc.collect()
    return None


def _question(trial: Trial) -> Record:
    record = trial.key | {"group": trial.group, "prompt_tokens": len(trial.prompt.ids)}
    if (item := trial.item) is None:
        return record
    return record | {
        "facts": [fact if len(fact) <= 300 else f"{fact[:300]}..." for fact in item.facts],
        "fact_offsets": trial.prompt.offsets,
        "question": item.question.strip(),
        "expected": list(item.answers),
        "chance": item.chance,
    }
