"""What all schemes share: a target, a window, and a step that fills in the defaults."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import parse_length
from hf_posenc.schemes.rope import Rope

SCHEMES: dict[str, type["Scheme"]] = {}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A way to encode positions, with its settings.

    Give ``max_length``, the target in tokens, or ``factor``, the target over the window.
    ``original_length`` overrides the window, which is the config's ``max_position_embeddings``.
    ``origin`` is set by ``describe``, and says in words where the values came from.
    """

    name: ClassVar[str]
    kind: ClassVar[str]
    is_static: ClassVar[bool] = False
    replaces_rope: ClassVar[bool] = False
    keeps_rope: ClassVar[bool] = True

    factor: float | None = None
    max_length: int | None = None
    original_length: int | None = None
    origin: str = field(default="", compare=False)

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SCHEMES.setdefault(cls.name, cls)

    def __post_init__(self) -> None:
        self._clean("factor", checks.number, at_least=1)
        self._clean("max_length", parse_length)
        self._clean("original_length", parse_length)

    def _clean(self, name: str, check: Any, **bounds: Any) -> None:
        """Check a field and store its clean form. None passes where it is the default."""
        value = getattr(self, name)
        if value is not None or getattr(type(self), name) is not None:
            object.__setattr__(self, name, check(value, name, **bounds))

    def resolve(self, rope: Rope) -> "Scheme":
        """Return the scheme with every value filled in for a model's rotary embedding."""
        window = self.original_length or rope.window
        if window < 2:
            raise InputError(f"The window must hold at least 2 tokens; got {window}")
        if self.max_length is not None:
            target = self.max_length
        elif self.factor is not None:
            target = parse_length(round(min(self.factor, 1e9) * window), "factor x window")
        else:
            raise InputError(f"{self.name} needs max_length or factor, such as max_length=8192")
        if self.factor is not None and abs(self.factor * window - target) > 0.5:
            raise InputError(
                f"factor={self.factor:g} and max_length={target} disagree: the window is "
                f"{window}, so that length is a factor of {target / window:g}. Give only one."
            )
        if target < window:
            raise InputError(
                f"max_length={target} is below the model's window of {window}. If the model was "
                "trained on less than its config says, give that as original_length."
            )
        source = "original_length" if self.original_length else "config.max_position_embeddings"
        sized = dataclasses.replace(
            self,
            factor=self.factor or target / window,
            max_length=target,
            original_length=window,
            origin=self.origin or f"window from {source}",
        )
        if rope.prescaled and not self.origin:
            sized = sized._noting("on top of the checkpoint's own scaling")
        return sized.with_defaults(dataclasses.replace(rope, window=window))

    def with_defaults(self, rope: Rope) -> "Scheme":
        """Fill in and check the settings that depend on the model. The target is known by now."""
        return self

    def _noting(self, note: str, **changes: Any) -> Self:
        return dataclasses.replace(self, origin=f"{self.origin}; {note}", **changes)

    def is_identity(self, rope: Rope) -> bool:
        return self.scaling_factor == 1

    @property
    def has_target(self) -> bool:
        return bool(self.factor or self.max_length)

    @property
    def scaling_factor(self) -> float:
        assert self.factor is not None, "the scheme is not resolved"
        return self.factor

    @property
    def target_length(self) -> int:
        assert self.max_length is not None, "the scheme is not resolved"
        return self.max_length
