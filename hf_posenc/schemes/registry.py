"""Schemes by name, and their stored form."""

import dataclasses
from typing import Any

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.schemes import (
    absolute,
    auto,
    banded,
    decaying,
    encoding,
    longrope,
    relative,
    remapped,
    static,
)
from hf_posenc.schemes.base import SCHEMES, Scheme

NONE = "none"
_EXTENDING = (static, longrope, banded, remapped, auto)
_REPLACING = (encoding, absolute, relative, decaying)
_MODULES = [module.__name__ for module in (*_EXTENDING, *_REPLACING)]


def methods() -> list[str]:
    """Return the names that ``patch`` takes, besides ``none``."""
    ours = [name for name, scheme in SCHEMES.items() if scheme.__module__ in _MODULES]
    return sorted(ours, key=lambda name: _MODULES.index(SCHEMES[name].__module__))


def method_name(name: Any) -> str:
    """Return the usual spelling of a method's name, which may be ``none``."""
    return checks.known_name(name, [NONE, *methods()], "method")


def option_names(kind: type[Scheme]) -> list[str]:
    """Return the keywords that a method takes."""
    return [field.name for field in dataclasses.fields(kind) if field.name != "origin"]


def build(method: str | Scheme, options: dict[str, Any]) -> Scheme | None:
    """Return the scheme that a name and keywords stand for, or None for ``none``."""
    if isinstance(method, Scheme):
        if not hasattr(kind := type(method), "name"):
            raise InputError(f"{kind.__name__} is no method. Give one such as Yarn(factor=4).")
    elif (name := method_name(method)) != NONE:
        kind = SCHEMES[name]
    elif extra := set(options) - {"factor", "max_length"}:
        raise InputError(f"The method none takes no options; got {', '.join(sorted(extra))}")
    else:
        return None
    names = option_names(kind)
    given = {checks.known_name(k, names, f"{kind.name} option"): v for k, v in options.items()}
    if not isinstance(method, Scheme):
        return kind(**given)
    return dataclasses.replace(method, **given) if given else method


def to_dict(scheme: Scheme) -> dict[str, Any]:
    """Return a scheme as JSON values. Defaults are included, so that they may change later."""
    values = dataclasses.asdict(scheme)
    plain = {k: list(v) if isinstance(v, tuple) else v for k, v in values.items() if v is not None}
    return {"method": scheme.name, **plain}


def from_dict(data: Any) -> Scheme:
    """Return the scheme that ``to_dict`` stored."""
    if not isinstance(data, dict) or "method" not in data:
        raise InputError("The stored scheme has no method")
    options = {key: value for key, value in data.items() if key not in ("method", "origin")}
    scheme = build(data["method"], options)
    if scheme is None:
        raise InputError("A stored scheme cannot be none")
    return dataclasses.replace(scheme, origin=str(data.get("origin", "")))
