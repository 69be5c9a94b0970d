"""What a saved folder's ``auto_map`` leads to under ``trust_remote_code=True``.

Saved folders import these two classes, so their names and this module's path are a stored format.
"""

import copy
from typing import Any, ClassVar

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.patching import saved_files, settings
from hf_posenc.patching.api import restore
from hf_posenc.saving.folders import load_with_scheme
from hf_posenc.saving.sources import HUB_KEYWORDS, Source


class CausalLMLoader:
    """Stands where transformers expects a model class, and gives the stock class, patched."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM

    @classmethod
    def from_pretrained(
        cls, name: checks.PathLike, config: Any, **keywords: Any
    ) -> PreTrainedModel:
        """Load a saved model with its scheme.

        Args:
            name: The hub id or the folder.
            config: Its config, as ``AutoConfig`` loaded it.
            **keywords: For the stock ``from_pretrained``.

        Returns:
            The patched model.

        Raises:
            ValueError: If the stored scheme is missing or damaged, or its settings were edited.
        """
        _record(config := copy.deepcopy(config))
        keywords.pop("_from_auto", None)
        source = Source(str(name), {k: v for k, v in keywords.items() if k in HUB_KEYWORDS})
        return load_with_scheme(source, config, cls.auto_class.from_pretrained, keywords)

    @classmethod
    def _from_config(cls, config: Any, **keywords: Any) -> PreTrainedModel:
        record = _record(config := copy.deepcopy(config))
        saved_files.remove_loader(config)
        settings.write(config.get_text_config(), record.original)
        restore(model := cls.auto_class.from_config(config, **keywords), record.scheme)
        return model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any) -> None:
        """Do nothing. A patched model writes its own ``auto_map`` when it is saved."""


class ImageTextToTextLoader(CausalLMLoader):
    """The same for a model that also takes images."""

    auto_class = AutoModelForImageTextToText


def _record(config: Any) -> settings.Record:
    if (record := settings.stored_record(config.get_text_config())) is None:
        raise InputError(
            "This model's rope settings were replaced after it was saved with a scheme. Load it "
            "as it is, and then call hf_posenc.patch."
        )
    return record
