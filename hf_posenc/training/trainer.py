"""Trainer with a chunked loss, tails, and checkpoints that carry the scheme."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_posenc.errors import InputError
from hf_posenc.forward.loss import UNSCORED, token_losses
from hf_posenc.forward.tails import Prefix
from hf_posenc.patching import settings
from hf_posenc.runs.devices import Placement
from hf_posenc.runs.folder import RunFolder
from hf_posenc.saving import encoding_weights
from hf_posenc.saving.sources import Source
from hf_posenc.training.batches import Example, Examples, collate, plain_example
from hf_posenc.training.recipe import Recipe
from hf_posenc.training.teacher import Teacher

CHECKPOINTS = "checkpoints"


def arguments(recipe: Recipe, tails: int, placement: Placement, out: Path) -> TrainingArguments:
    """Return Trainer's arguments. A checkpoint holds no cache, so it waits for a sequence's end."""
    given = recipe.trainer.model_dump(exclude={"gradient_checkpointing"})
    whole = tails // math.gcd(tails, recipe.trainer.gradient_accumulation_steps)
    given["save_steps"] = math.ceil(given["save_steps"] / whole) * whole
    fields = TrainingArguments.__dataclass_fields__
    name = next(n for n in ("activation_checkpointing", "gradient_checkpointing") if n in fields)
    found = TrainingArguments(
        **given,
        **{name: recipe.trainer.gradient_checkpointing, f"{name}_kwargs": {"use_reentrant": False}},
        output_dir=str(out / CHECKPOINTS),
        eval_strategy="steps" if given["eval_steps"] else "no",
        per_device_eval_batch_size=1,
        use_cpu=placement.device.type == "cpu",
        bf16=placement.dtype == torch.bfloat16,
        fp16=placement.dtype == torch.float16,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        # Trainer writes this into the config, and so into all that it saves.
        use_cache=True,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    if found.n_gpu > 1:
        # One process would copy the model to every GPU, and the hooks on its head with it.
        found._n_gpu = 1
    return found


class LongTrainer(Trainer):
    """The loss of a step is the mean over its scored tokens, in all processes."""

    loss_is_scaled_for_ga = True

    def __init__(
        self, model: Any, tokenizer: Any, examples: Examples, args: Any, teacher: Teacher | None
    ) -> None:
        super().__init__(
            model,
            args,
            data_collator=collate,
            train_dataset=examples,
            eval_dataset=[plain_example(piece) for piece in examples.corpus.held_out] or None,
        )
        self.remove_callback(PrinterCallback)
        self.model_accepts_loss_kwargs = True
        # Trainer would change the model's special tokens to match a tokenizer that it was given.
        self._tokenizer, self._teacher, self._prefix = tokenizer, teacher, Prefix(model)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Example], num_batches: int, device: torch.device
    ) -> tuple[list[Example], Tensor]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        count = sum(int((batch["targets"] != UNSCORED).sum()) for batch in batches)
        mean = self.accelerator.reduce(torch.tensor(float(count), device=device), "mean")
        return batches, mean.clamp(min=1e-6)

    def compute_loss(
        self, model: Any, inputs: Example, return_outputs: bool = False, num_items_in_batch: Any = 0
    ) -> Tensor:
        inputs, inner = dict(inputs), self.accelerator.unwrap_model(model)
        targets, tail = inputs.pop("targets"), inputs.pop("tail", None)
        taught = inputs.pop("taught")
        teacher = self._teacher if torch.is_grad_enabled() else None
        if tail is None:
            distillation = teacher.on_batch(inputs, taught) if teacher else None
            losses = token_losses(
                inner, targets, through=model, distillation=distillation, use_cache=False, **inputs
            )
        else:
            ids = inputs["input_ids"]
            if first := int(tail) == 0:
                self._prefix = Prefix(inner)
            distillation = teacher.on_tail(ids, taught, first=first) if teacher else None
            losses = self._prefix.losses(ids, targets, through=model, distillation=distillation)
        loss: Tensor = losses.sum() / (num_items_in_batch or len(losses))
        return loss

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Example, *_: Any, **__: Any) -> tuple[Any, ...]:
        return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if hasattr(own := self.accelerator.unwrap_model(self.model), "peft_config"):
            encoding_weights.read_from_adapter(own, Source(str(resume_from_checkpoint)))

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        with settings.quiet():
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self._tokenizer.save_pretrained(output_dir)
            Path(output_dir, "training_args.bin").unlink(missing_ok=True)


class Journal(TrainerCallback):
    """Shows progress, and notes each checkpoint once every process has written its part."""

    def __init__(self, folder: RunFolder, wait: Callable[[], None], advance: Any) -> None:
        self._folder, self._wait, self._advance = folder, wait, advance

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise InputError(
                    f"The loss is {logs['loss']} at step {state.global_step}. Lower "
                    "trainer.learning_rate, or if the dtype is float16, use another."
                )
            self._advance(f"step {state.global_step}, loss {logs['loss']:.3f}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._wait()
        if args.should_save:
            self._folder.append(0, {"checkpoint": state.global_step})


def last_checkpoint(folder: RunFolder) -> tuple[int, str | None]:
    """Return the step and the path of the latest checkpoint that was written whole."""
    steps = sorted(entry["checkpoint"] for entry in folder.entries() if "checkpoint" in entry)
    paths = ((step, folder.path / CHECKPOINTS / f"checkpoint-{step}") for step in reversed(steps))
    return next(((step, str(path)) for step, path in paths if path.is_dir()), (0, None))
