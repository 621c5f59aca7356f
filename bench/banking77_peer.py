"""The BANKING77 job in TRL's SFTTrainer, which prints a JSON line for each step, and its scoring.

The peer gets every CPU saving that it has: bf16 weights where the processor multiplies them, no
recomputing, fused AdamW, and a choice among the ways to avoid padding.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
Row = dict[str, str]
# A row has about 52 tokens, so each way takes about 16 rows a step.
LAYOUTS: dict[str, dict[str, Any]] = {
    "grouped": {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 16},
    "padding-free": {"padding_free": True, "max_length": None, "per_device_train_batch_size": 16},
    "packed": {
        "packing": True,
        "max_length": 216,
        "pad_to_multiple_of": 216,
        "per_device_train_batch_size": 4,
    },
}


class StepLines(TrainerCallback):  # type: ignore[misc]
    def on_log(self, *_: Any, logs: dict[str, Any], train_dataloader: Any, **__: Any) -> None:
        if "loss" in logs:
            line = {"loss": logs["loss"], "steps": len(train_dataloader), "at": time.perf_counter()}
            print(json.dumps(line), flush=True)


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def turn(role: str, text: str) -> list[Row]:
    return [{"role": role, "content": text}]


def load(name: str) -> Any:
    dtype = torch.bfloat16 if BF16 else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def train(args: argparse.Namespace) -> None:
    rows = [
        {"prompt": turn("user", row["prompt"]), "completion": turn("assistant", row["completion"])}
        for row in read_rows(args.data)
    ]
    config = SFTConfig(
        output_dir=str(args.adapter),
        num_train_epochs=1,
        max_steps=args.steps,
        learning_rate=5e-4,
        lr_scheduler_type="cosine",
        warmup_steps=0.03,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=BF16,
        activation_checkpointing=False,
        torch_compile=args.compile,
        # The rows are sorted by intent, and packing joins neighbours.
        shuffle_dataset=True,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        **LAYOUTS[args.layout],
    )
    trainer = SFTTrainer(
        load(args.model),
        config,
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[StepLines()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


def score(args: argparse.Namespace) -> None:
    model = PeftModel.from_pretrained(load(args.model), args.adapter).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    rows = sorted(read_rows(args.data), key=lambda row: len(row["prompt"]))
    hits = 0
    for start in range(0, len(rows), 32):
        group = rows[start : start + 32]
        batch: Any = tokenizer.apply_chat_template(
            [turn("user", row["prompt"]) for row in group],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=BF16):
            output = model.generate(**batch, max_new_tokens=32, do_sample=False)
        new_tokens = output[:, batch["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
        hits += sum(a.strip() == row["completion"] for a, row in zip(answers, group, strict=True))
    print(json.dumps({"exact_match": hits / len(rows)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "score"])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--layout", choices=LAYOUTS, default="grouped")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--steps", type=int, default=-1, help="for a trial")
    args = parser.parse_args()
    (train if args.action == "train" else score)(args)


if __name__ == "__main__":
    main()
