"""Methods as users type them: ``name:option=value:option=value``, and lists of those."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from hf_posenc.errors import InputError
from hf_posenc.lengths import parse_length
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme


def listed(values: Any, what: str) -> list[Any]:
    """Return a list from a list, one object, or text with commas."""
    if isinstance(values, str):
        # A comma inside a number, as in neighbors=1,024, separates nothing.
        values = [v for v in re.split(r",(?![0-9]{3}\b(?!%))", values) if v.strip()]
    values = list(values) if isinstance(values, Iterable) else [values]
    if not values:
        raise InputError(f"{what} is empty")
    return values


def parse_spec(text: str) -> tuple[str, dict[str, Any]]:
    """Split ``name:option=value``. A value is JSON, or else text."""
    name, *pairs = re.split(r"\s*:\s*(?=[\w-]+\s*=)", text.strip())
    options: dict[str, Any] = {}
    for pair in pairs:
        key, value = (part.strip() for part in pair.split("=", 1))
        options[key := key.lower().replace("-", "_")] = value
        with contextlib.suppress(ValueError):
            options[key] = json.loads(value.lower())
    return name, options


def spec_of(name: str, options: dict[str, Any]) -> str:
    """Return the text that ``parse_spec`` splits."""
    return name + "".join(f":{key}={value}" for key, value in options.items())


def choose_methods(values: Any) -> dict[str, Scheme | None]:
    """Return schemes by their labels. None is the model as it was loaded."""
    methods: dict[str, Scheme | None] = {}
    for value in listed(values, "methods"):
        if isinstance(value, Scheme):
            scheme: Scheme | None = value
            label = value.name
            while methods.get(label, value) != value:
                label += "'"
        else:
            name, options = parse_spec(str(value))
            scheme, label = (
                registry.build(name, options),
                spec_of(registry.method_name(name), options),
            )
        methods[label] = scheme
    return methods


def sized(scheme: Scheme, max_length: int | None, original_length: int | None) -> Scheme:
    """Give a scheme the run's target and window, unless it brings its own."""
    return dataclasses.replace(
        scheme,
        max_length=scheme.max_length if scheme.has_target else max_length,
        original_length=scheme.original_length or original_length,
    )


def with_lengths(scheme: Scheme, max_length: Any, original_length: Any) -> Scheme:
    """Give a scheme the lengths that were set beside it, which its own must not contradict."""
    for key, value in {"max_length": max_length, "original_length": original_length}.items():
        if value is None:
            continue
        if (own := getattr(scheme, key)) not in (None, length := parse_length(value, key)):
            raise InputError(f"{key} is given twice, as {length} and as {own}. Give only one.")
        scheme = dataclasses.replace(scheme, **{key: length})  # type: ignore[arg-type]
    return scheme


def choose_scheme(method: str | None, max_length: Any, original_length: Any) -> Scheme | None:
    """Return the one scheme that these three flags name. A length alone means ``auto``."""
    unsized = max_length is None and original_length is None
    if method is None and unsized:
        return None
    scheme = registry.build(*parse_spec(method or "auto"))
    if scheme is None and not unsized:
        raise InputError("The method none extends nothing, so it takes no length")
    return scheme and with_lengths(scheme, max_length, original_length)


def scheme_to_export(
    own: Scheme | None, method: str | None, max_length: Any, original_length: Any
) -> Scheme | None:
    """Return the scheme to put in place of a model's ``own``. A length alone means ``yarn``."""
    if method is None and max_length is None and original_length is None:
        return None
    scheme = choose_scheme(method or "yarn", max_length, original_length)
    if method or own is None:
        return scheme
    for key in ("max_length", "original_length"):
        if getattr(scheme, key) not in (None, getattr(own, key)):
            raise InputError(
                f"The model was saved with {own.name} from {own.original_length} to "
                f"{own.max_length} tokens. Leave the lengths out, or to replace that scheme, give "
                "`method`."
            )
    return None
