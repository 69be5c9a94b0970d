"""The answers that an output folder holds, so that a run can be resumed or extended."""

import hashlib
import json
from collections import defaultdict
from typing import Any

from hf_posenc.errors import InputError
from hf_posenc.evaluation.results import CUT_OFF, DONE, UNANSWERED, Record
from hf_posenc.evaluation.tasks.item import PERPLEXITY, QUESTIONS
from hf_posenc.evaluation.tasks.trial import KEY, Trial
from hf_posenc.runs.devices import Processes
from hf_posenc.runs.folder import RunFolder
from hf_posenc.schemes.registry import NONE

FORMAT_VERSION = 2
_LISTS = ("models", "methods", "tasks", "lengths")
_GROWING = (*_LISTS, "trials", "max_length")
_FREE = ("scorer", "text", "questions", "served_model", "endpoint")
"""Settings that may change. The texts count by their hashes, and a server is pinned apart."""
_INTERNAL = ("scheme_hash", "request_hash", "from_earlier_run")
_VERSION_1 = "the run of format 1"


def scheme_hash(scheme: Record | None) -> str:
    """Return what tells a stored scheme from any other. ``none`` is the model as it was loaded."""
    if scheme is None:
        return NONE
    values = {name: value for name, value in scheme.items() if name != "origin"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class Journal:
    """Finished trials by their model, the scheme that they ran under, and their key.

    Without a folder, it holds those of this run alone. Only the main process reads the folder and
    records settings in it; each process appends its own answers.
    """

    def __init__(self, folder: RunFolder | None, processes: Processes) -> None:
        self._folder, self._processes = folder, processes
        self._owner = folder if processes.rank == 0 else None
        self._entries: dict[str, Record] = {}
        self._version_1: Record = {}
        self._changed_since_version_1 = False
        self.load()

    def load(self) -> None:
        """Read the folder, on all processes together."""
        owner = self._owner
        held = [(owner.stored(FORMAT_VERSION), owner.entries())] if owner else []
        if owner and held[0][1]:
            owner.compare(held[0][0], {"the command": "eval"})
        for stored, entries in self._processes.gather(held):
            self._stored = stored = _migrated(stored) if entries else {}
            self._version_1 = stored.get(_VERSION_1, {})
            for entry in entries:
                entry["from_earlier_run"] = True
                if "scheme_hash" not in entry:
                    pinned = self._version_1.get(f"{entry['model']}, {entry['method']}, scheme")
                    entry["scheme_hash"] = scheme_hash(None if entry["method"] == NONE else pinned)
            self.remember(entries)

    def remember(self, entries: list[Record]) -> None:
        """Count entries as done, but for those that are to be tried again."""
        for entry in entries:
            if entry["status"] not in UNANSWERED:
                self._entries[_key(entry["model"], entry["scheme_hash"], entry)] = entry

    def passages(self, model: str) -> dict[str, dict[int, int]]:
        """Return where a model's passages for perplexity end, by task and index."""
        ends: dict[str, dict[int, int]] = defaultdict(dict)
        for entry in sorted(self._entries.values(), key=lambda entry: entry["length"] or 0):
            if entry["model"] == model and "text_end" in entry:
                ends[entry["task"]][entry["index"]] = entry["text_end"]
        return ends

    def check(self, settings: Record) -> None:
        """Refuse settings that do not repeat or extend those of the folder.

        Raises:
            InputError: A setting differs, or the new results would lack some of the folder's.
        """
        earlier = self._version_1
        self._changed_since_version_1 = any(
            earlier.get(name) != settings[name] for name in ("lengths", "trials")
        )
        if self._folder is None or not (stored := self._stored):
            return
        self._folder.compare(stored, _fixed(settings))
        target, longest = stored.get("max_length"), max(stored.get("lengths", [0]))
        allowed = [target] if target else [None, longest, settings["lengths"][-1]]
        if "max_length" in stored and settings["max_length"] not in allowed:
            self._folder.compare(stored, {"max_length": settings["max_length"]})
        for name in _LISTS:
            if lacking := [v for v in stored.get(name, ()) if v not in settings[name]]:
                every = ",".join(map(str, dict.fromkeys([*stored[name], *settings[name]])))
                raise InputError(
                    f"{self._folder.path} holds a run with other settings: it has results for "
                    f"{', '.join(map(str, lacking))} too. To extend it, give all of them, as in "
                    f"{name}={every}; or choose a new folder."
                )
        if settings["trials"] < stored.get("trials", 0):
            raise InputError(
                f"{self._folder.path} holds a run with other settings: trials was "
                f"{stored['trials']}, and can only grow. Choose a new folder."
            )

    def begin(self, settings: Record) -> None:
        """Bind the folder, which this run has claimed, to the settings that cannot change."""
        self.load()
        self.check(settings)
        if self._owner:
            self._owner.store(self._stored, FORMAT_VERSION)
        self.pin(_fixed(settings))

    def pin(self, facts: Record) -> None:
        """Record facts, such as a hash of the weights, and refuse any that the folder denies."""
        if self._owner:
            self._owner.pin(facts, FORMAT_VERSION)
        # No process adds to the journal before the main one has checked the folder.
        self._processes.gather([])

    def finish(self, settings: Record) -> None:
        """Record what the results now hold, so that no later run replaces them with less."""
        if self._owner:
            grown = {name: settings[name] for name in _GROWING}
            self._owner.store(self._owner.stored(FORMAT_VERSION) | grown, FORMAT_VERSION)

    def has_other_scheme(self, model: str, method: str, scheme: str) -> bool:
        """Whether the folder has a method's answers only under another scheme than this."""
        own = (e for e in self._entries.values() if (e["model"], e["method"]) == (model, method))
        hashes = {entry["scheme_hash"] for entry in own} - {NONE}
        return bool(hashes) and scheme not in hashes

    def find(self, model: str, scheme: str, trial: Trial) -> Record | None:
        """Return a trial's entry, if it is done.

        Raises:
            InputError: The folder holds its answer to another prompt.
        """
        if (entry := self._entries.get(_key(model, scheme, trial.key))) is None:
            return None
        if not self._is_for(entry, trial):
            if trial.group == PERPLEXITY:
                return None
            raise InputError(
                f"{self._folder and self._folder.path} holds a run with other settings: the "
                f"prompts of {trial.task} were others. Choose a new folder."
            )
        return entry

    def record(self, entry: Record, trial: Trial) -> Record:
        """Return an entry as an item of the results, without its model and its method."""
        record = {k: v for k, v in entry.items() if k not in (*_INTERNAL, "model", "method")}
        if trial.group == QUESTIONS and trial.grader and entry.get("from_earlier_run"):
            # The scorer may be another by now.
            graded = trial.grader.grade(entry["answer"], ended=entry["status"] != CUT_OFF)
            if entry["status"] not in (DONE, CUT_OFF):
                del graded["status"]
            record.pop("score", None)
            record |= trial.record | graded
        return record | {k: v for k, v in trial.details.items() if k not in record}

    def _is_for(self, entry: Record, trial: Trial) -> bool:
        """Format 1 has no hashes of prompts. Its items are the same, in slightly other places."""
        if "request_hash" not in entry and trial.group == PERPLEXITY:
            return not self._changed_since_version_1
        ours = trial.record
        same_item = entry.get("facts") == ours.get("facts")
        same_item &= set(entry.get("expected", ())) == set(ours.get("expected", ()))
        return same_item and entry.get("request_hash", trial.request_hash) == trial.request_hash

    def append(self, entry: Record) -> None:
        """Write an entry to this process's journal."""
        if self._folder is not None:
            self._folder.append(self._processes.rank, entry)


def _key(model: str, scheme: str, trial: Record) -> str:
    return json.dumps([model, scheme, *(trial[name] for name in KEY)])


def _fixed(settings: Record) -> Record:
    kept = {name: value for name, value in settings.items() if name not in (*_GROWING, *_FREE)}
    return {"the command": "eval", "asking a server": bool(settings["endpoint"])} | kept


def _migrated(stored: Record) -> Record:
    """Return settings of format 1 as those of format 2, which keep them whole under one key."""
    if stored.get("format_version") != 1:
        return stored
    new: dict[str, Any] = dict.fromkeys(("system_prompt", "prompt_template", "columns"))
    new["asking a server"] = False
    for model in stored["models"]:
        for name in ("weights", "dtype", "device"):
            if pinned := stored.get(f"{model}, {stored['methods'][0]}, {name}"):
                new[f"{model}, {name}"] = pinned
    # The hash of the questions was made in another way, so they are compared one by one.
    kept = {
        name: value for name, value in stored.items() if name != "questions_sha256" or not value
    }
    return kept | new | {"format_version": FORMAT_VERSION, _VERSION_1: stored}
