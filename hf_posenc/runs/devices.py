"""Where and in which precision a job's model runs, and how processes share the job."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from transformers import AttentionInterface

from hf_posenc import checks
from hf_posenc.errors import InputError
from hf_posenc.saving.folders import load

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


class Processes:
    """This process among those of ``accelerate launch``, or else alone."""

    def __init__(self, *, cpu: bool = False) -> None:
        self.rank, self.count, self.device = 0, 1, None
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # One process may finish its share long before another.
            state = PartialState(cpu or _accelerator() is None, timeout=timedelta(days=1))
            self.rank, self.count = state.process_index, state.num_processes
            self.device = torch.device("cpu") if state.device.type == "cpu" else state.device

    @property
    def sharded(self) -> bool:
        """Whether accelerate was launched with FSDP."""
        return bool(parse_flag_from_env("ACCELERATE_USE_FSDP"))

    def gather(self, values: list[Any]) -> list[Any]:
        """Return the values of all processes, joined in the order of their ranks."""
        return list(gather_object(values)) if self.count > 1 else values


@dataclass(frozen=True)
class Placement:
    """Checked values of ``--device``, ``--dtype``, ``--device-map`` and the attention back end."""

    device: torch.device
    dtype: torch.dtype
    device_map: str | None
    attn_implementation: str | None
    processes: Processes

    @classmethod
    def choose(
        cls,
        device: Any = None,
        dtype: Any = None,
        device_map: str | None = None,
        attn_implementation: str | None = None,
    ) -> "Placement":
        """Check what was given, and take the fastest safe choice for the rest."""
        place = _device(device)
        processes = Processes(cpu=place.type == "cpu")
        if device_map is not None:
            device_map = checks.known_name(device_map, _DEVICE_MAPS, "device map")
            if device is not None or processes.count > 1:
                raise InputError("A device map goes with neither a device nor several processes")
        if attn_implementation is not None and "/" not in attn_implementation:
            known = ["eager", *(n for n in AttentionInterface() if not n.startswith("hf_posenc"))]
            attn_implementation = checks.known_name(attn_implementation, known, "attention")
        place = processes.device or place
        return cls(place, _dtype(dtype, place), device_map, attn_implementation, processes)

    def load(self, name: checks.PathLike, **keywords: Any) -> Any:
        """Load a model or an adapter here. The keywords go to ``from_pretrained``."""
        place = self.device_map or (None if self.device.type == "cpu" else self.device)
        usual = {"dtype": self.dtype, "attn_implementation": self.attn_implementation}
        return load(name, device_map=place, **usual | keywords)


def dtype_name(dtype: torch.dtype | str) -> str:
    """Return ``bfloat16`` for ``torch.bfloat16``."""
    return str(dtype).removeprefix("torch.")


def out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation. Only CUDA's has a type of its own."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(sign in str(error).lower() for sign in signs)


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def _device(name: Any) -> torch.device:
    accelerator, spelling = _accelerator(), str(name).strip().lower()
    if name is None or spelling == "auto":
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        numbered = (f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))
        present += [accelerator.type, *numbered]
    if spelling not in present:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(present)}.")
    return torch.device(spelling)


def _dtype(name: Any, device: torch.device) -> torch.dtype:
    names = ["auto", *_DTYPES, *_DTYPES.values()]
    chosen = checks.known_name(dtype_name(name or "auto"), names, "dtype")
    if chosen == "auto":
        return torch.bfloat16 if _fast_in_bf16(device) else torch.float32
    dtype: torch.dtype = getattr(torch, {v: k for k, v in _DTYPES.items()}.get(chosen, chosen))
    return dtype


def _fast_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
