"""A training folder that release 0.1 pinned, under a later release."""

import json
from types import SimpleNamespace

import pytest

import hf_posenc
from hf_posenc.runs.folder import RunFolder
from hf_posenc.training import releases

SIZE = {"factor": 4.0, "max_length": 128, "original_length": 32, "log_n": False}
# This is what release 0.1 stored for a recipe with method=auto.
STAND_IN = SIZE | {"method": "self-extend", "neighbors": 16, "group_size": 14}
STAND_IN["origin"] = "chosen by auto; every head sees far keys, as no weights are loaded to probe"


@pytest.fixture
def carry_over(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_posenc, "__version__", "9.0.0")
    folder = RunFolder(tmp_path)
    folder.state.mkdir()
    stored = {"format_version": 1, "the release": "0.1.0", "the hash of the text": "a"}
    (folder.state / "settings.json").write_text(json.dumps(stored | {"scheme": STAND_IN}))
    folder.append(0, {"checkpoint": 2})

    def call(tokens="a", has_replies=False, **options):
        scheme = hf_posenc.Auto(max_length=128)
        plan = SimpleNamespace(scheme=scheme, recipe=SimpleNamespace(scheme=scheme))
        plan.examples = SimpleNamespace(corpus=SimpleNamespace(has_replies=has_replies))
        settings = {"the hash of the text": tokens, "scheme": SIZE | {"method": "auto"} | options}
        releases.carry_over(plan, settings, folder)
        return folder.entries()

    return call


def test_a_run_under_auto_goes_on_from_its_checkpoint(carry_over):
    assert carry_over() == carry_over() == [{"checkpoint": 2}]


@pytest.mark.parametrize("changes", [{"tokens": "b"}, {"neighbors": 8}, {"method": "yarn"}])
def test_another_text_or_scheme_is_refused(carry_over, changes):
    with pytest.raises(ValueError, match="other settings"):
        carry_over(**changes)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"tokens": "b", "has_replies": True}, "other tokens"),
        ({"original_length": 16}, "window"),
        ({"band_group_sizes": [4]}, "group size"),
    ],
)
def test_what_this_release_works_out_differently_starts_again(carry_over, changes, why):
    with pytest.warns(UserWarning, match=f"starts again.*{why}"):
        assert carry_over(**changes) == []
