"""Train a patched model with a script of your own, resume it, and export the result.

    python examples/own_trainer.py --text book.txt --out results/own
    python examples/own_trainer.py --text book.txt --out results/own-trl --trl    # pip install trl

The same command goes on from the last checkpoint. Only the three marked lines are hf_posenc's.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_posenc


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--trl", action="store_true", help="Use TRL's SFTTrainer.")
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model)
    hf_posenc.patch(model, "yarn", max_length=args.max_length)  # 1. Every save keeps this scheme.

    ids = tokenizer.encode(args.text.read_text("utf-8-sig"), verbose=False)
    rows = [ids[at : at + args.max_length] for at in range(0, len(ids) - 1, args.max_length)]
    options = {
        "output_dir": str(args.out),
        "max_steps": args.steps,
        "save_steps": 0.5,
        "learning_rate": 2e-4,
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": True,
        "bf16": False,
    }
    if args.trl:
        from trl import SFTConfig, SFTTrainer

        # TRL would otherwise cut each row to 1024 tokens.
        base, config = SFTTrainer, SFTConfig(**options, max_length=args.max_length)
    else:
        base, config = Trainer, TrainingArguments(**options)

    class LongTrainer(hf_posenc.ChunkedLossMixin, base):  # 2. No length x vocabulary logits.
        pass

    trainer = LongTrainer(
        model=get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")),
        args=config,
        train_dataset=Dataset.from_dict({"input_ids": rows, "labels": rows}),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=any(args.out.glob("checkpoint-*")))
    trainer.save_model()
    if trainer.is_world_process_zero():
        # 3. A merged checkpoint that needs no plugin.
        hf_posenc.export(hf_posenc.load(args.out), args.out / "export", tokenizer=tokenizer)


if __name__ == "__main__":
    main()
