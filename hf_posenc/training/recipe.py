"""What a recipe may say. The keys under ``trainer`` have the names that Trainer gives them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.lengths import parse_length
from hf_posenc.schemes import registry
from hf_posenc.schemes.base import Scheme
from hf_posenc.schemes.specs import with_lengths

FORMAT_VERSION = 1


def _one_of(names: Any) -> BeforeValidator:
    return BeforeValidator(lambda name: checks.known_name(name, get_args(names), "choice"))


def _several(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"expected a number; got {value}")
    return value


Length = Annotated[int, BeforeValidator(lambda value: parse_length(value, "it"))]
Whole = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_a_flag)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(lt=1)]
Name = Annotated[str, Field(min_length=1)]
BatchKind = Literal["full", "pose", "tails"]
WeightKind = Literal["lora", "qlora", "full"]
Schedule = Literal["linear", "cosine", "constant_with_warmup"]
Optimizer = Literal["adamw_torch", "adamw_torch_fused", "adafactor"]


class Part(BaseModel):
    """A block of a recipe. An unknown key is refused, with the nearest known one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return {} if data is None else data
        return {checks.known_name(key, cls.model_fields, "key"): v for key, v in data.items()}


class Source(Part):
    """A file, a folder or a dataset. ``weight`` is its share of the sequences."""

    text: Name
    text_column: Name | None = None
    weight: Positive = 1


def _sources(value: Any) -> list[Any]:
    return [{"text": source} if isinstance(source, str) else source for source in _several(value)]


class Data(Part):
    sources: Annotated[list[Source], BeforeValidator(_sources)] = []
    min_length: Length = 2
    join: bool = True
    held_out: Share = 0
    recall: Annotated[Number, Field(le=1)] = 0


class Batches(Part):
    """``length`` is that of a sequence: by default the target, or for PoSE the window."""

    kind: Annotated[BatchKind, _one_of(BatchKind)] = "full"
    length: Annotated[Length, Field(ge=2)] | None = None
    tails: Count = 12
    tail_length: Length = 256


class Weights(Part):
    """With no ``targets``, LoRA goes on every linear layer but the head."""

    kind: Annotated[WeightKind, _one_of(WeightKind)] = "lora"
    rank: Count = 16
    alpha: Positive = 32
    dropout: Share = 0
    targets: Annotated[list[Name], BeforeValidator(_several)] = []
    embeddings: bool = False
    norms: bool = False


class Optimisation(Part):
    max_steps: Count = 100
    learning_rate: Positive = 2e-4
    lr_scheduler_type: Annotated[Schedule, _one_of(Schedule)] = "linear"
    warmup_steps: Whole = 0
    per_device_train_batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    gradient_checkpointing: bool = False
    optim: Annotated[Optimizer, _one_of(Optimizer)] = "adamw_torch"
    weight_decay: Number = 0
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.95
    max_grad_norm: Number = 1
    save_steps: Count = 50
    save_total_limit: Annotated[Count, Field(ge=2)] = 2
    eval_steps: Count | None = None
    seed: Whole = 0


class Evaluation(Part):
    """Keywords of ``evaluate``. The lengths are by default the window and the target."""

    tasks: str | list[str] = "perplexity,passkey,modus-ponens"
    lengths: Any = None
    depths: Any = [0.1, 0.5, 0.9]
    trials: Count = 3
    text: Name | None = None
    text_column: Name | None = None
    chat: bool | None = None
    seed: Whole = 0


class Recipe(Part):
    format_version: int = FORMAT_VERSION
    model: Name
    method: Annotated[str, BeforeValidator(registry.method_name)] = "yarn"
    max_length: Annotated[Length, Field(ge=2)] | None = None
    original_length: Length | None = None
    options: dict[str, Any] = {}
    data: Data = Data()
    batches: Batches = Batches()
    weights: Weights = Weights()
    distillation: Annotated[Number, Field(le=1)] = 0
    trainer: Optimisation = Optimisation()
    eval: Annotated[list[Evaluation], BeforeValidator(_several)] = []

    @property
    def scheme(self) -> Scheme | None:
        """The scheme to train under, or None for the model as it is."""
        if (scheme := registry.build(self.method, self.options)) is not None:
            return with_lengths(scheme, self.max_length, self.original_length)
        if self.original_length is not None:
            raise InputError("The method none takes no original_length")
        return None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        scheme = self.scheme
        if scheme and not scheme.has_target:
            raise InputError(f"{self.method} needs a max_length, such as 8k")
        if self.batches.kind == "tails" and self.trainer.per_device_train_batch_size > 1:
            raise InputError(
                "Tails come one at a time. Use trainer.gradient_accumulation_steps for more."
            )
        if self.batches.kind == "tails" and self.trainer.gradient_checkpointing:
            raise InputError("Tails need a cache, which trainer.gradient_checkpointing turns off")
        if self.distillation and (self.weights.kind == "full" or self.weights.embeddings):
            raise InputError("distillation needs an adapter that leaves the embeddings alone")
        if self.distillation and (scheme is None or scheme.replaces_rope):
            raise InputError(f"distillation needs a method that extends RoPE; got {self.method}")
        if self.trainer.eval_steps and not self.data.held_out:
            raise InputError("trainer.eval_steps needs a data.held_out above 0")
        return self
