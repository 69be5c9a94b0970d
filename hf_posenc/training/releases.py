"""Go on with a training folder that another release of this package wrote."""

from typing import Any

from hf_posenc.runs.folder import RunFolder
from hf_posenc.training.plan import TrainingPlan

_ASKED_FOR = {"method", "max_length"}
_BEFORE_THE_PROBE = "no weights are loaded"
"""Release 0.1 pinned a stand-in for a scheme that awaits the probe, and said so in its origin."""


def carry_over(plan: TrainingPlan, settings: dict[str, Any], folder: RunFolder) -> bool:
    """Bind a folder to a run's settings, and allow for what this release works out differently.

    Returns:
        Whether the folder holds a finished run that this release would have computed differently.
        The plan's summary then does not describe those weights.

    Raises:
        InputError: A setting of the user's differs from the folder's.
    """
    folder.check_command(settings)
    causes = {}
    if plan.examples.corpus.has_replies:
        causes["the hash of the text"] = (
            "other tokens of its text are now learned: marked turns and rows are left out, and "
            "each reply gets the token that ends it"
        )

    earlier, now = folder.stored().get("scheme"), settings["scheme"]
    if earlier and now and plan.scheme and plan.recipe.scheme:
        changed = _changed_options(earlier, now)
        is_found_window = plan.recipe.scheme.original_length is None
        if not changed:
            settings = settings | {"scheme": earlier}
        elif changed == {"band_group_sizes"} and "band_group_sizes" not in earlier:
            causes["scheme"] = "auto's group size now follows the position of the query"
        elif is_found_window and "original_length" in changed and not changed & _ASKED_FOR:
            causes["scheme"] = (
                f"the model's window is now taken to be {now['original_length']:,}, and not "
                f"original_length={earlier['original_length']}"
            )
    finished = any("finished" in entry for entry in folder.entries())
    return folder.carry_over(settings, causes, finished=finished)


def _changed_options(earlier: dict[str, Any], now: dict[str, Any]) -> set[str]:
    """Return the options in which two stored schemes differ, apart from their prose."""
    names = (earlier.keys() | now.keys()) - {"origin"}
    awaits_probe = now["method"] == "auto" or isinstance(now.get("retrieval_heads"), float)
    if awaits_probe and _BEFORE_THE_PROBE in earlier.get("origin", ""):
        # Only the user's own options can be compared. The run resumes with what the probe chose
        # then, which its checkpoint holds, and so mixes no two schemes.
        names = now.keys() - {"origin", "method", "retrieval_heads"}
    return {name for name in names if earlier.get(name) != now.get(name)}
