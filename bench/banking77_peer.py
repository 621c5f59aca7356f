"""The BANKING77 job in transformers + PEFT: one epoch, then greedy exact match.

The peer gets the usual CPU savings: bf16 weights under autocast, rows packed without padding, and
logits only where there is a label.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

BATCH_ROWS = 16
Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def prompt_text(tokenizer: Any, row: Row) -> str:
    user = [{"role": "user", "content": row["prompt"]}]
    return str(tokenizer.apply_chat_template(user, add_generation_prompt=True, tokenize=False))


def encode(tokenizer: Any, row: Row) -> tuple[list[int], int]:
    """Returns the row's tokens through the end of the answer, and how many are prompt."""
    prompt = prompt_text(tokenizer, row)
    whole = prompt + row["completion"] + tokenizer.eos_token
    prompt_ids, ids = tokenizer([prompt, whole], add_special_tokens=False)["input_ids"]
    return ids, len(prompt_ids)


def packed_loss(model: Any, rows: list[tuple[list[int], int]]) -> torch.Tensor:
    ids: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    for tokens, prompt_length in rows:
        predictors += range(len(ids) + prompt_length - 1, len(ids) + len(tokens) - 1)
        positions += range(len(tokens))
        ids += tokens
    flat, keep = torch.tensor(ids), torch.tensor(predictors)
    logits = model(
        input_ids=flat[None],
        position_ids=torch.tensor([positions]),
        logits_to_keep=keep,
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), flat[keep + 1])


def train(model: Any, tokenizer: Any, rows: list[Row], bf16: bool) -> None:
    encoded = [encode(tokenizer, row) for row in rows]
    random.Random(0).shuffle(encoded)
    steps = math.ceil(len(encoded) / BATCH_ROWS)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4, weight_decay=0.0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, math.ceil(0.03 * steps), steps)
    for step in range(steps):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bf16):
            loss = packed_loss(model, encoded[step * BATCH_ROWS : (step + 1) * BATCH_ROWS])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"peer step {step + 1}/{steps}: loss {loss.item():.4f}", flush=True)


def exact_match(model: Any, tokenizer: Any, rows: list[Row], bf16: bool) -> float:
    tokenizer.padding_side = "left"
    by_length = sorted(rows, key=lambda row: len(row["prompt"]))
    hits = 0
    for start in range(0, len(rows), 32):
        group = by_length[start : start + 32]
        prompts = [prompt_text(tokenizer, row) for row in group]
        batch = tokenizer(prompts, add_special_tokens=False, padding=True, return_tensors="pt")
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bf16):
            output = model.generate(**batch, max_new_tokens=32, do_sample=False)
        new_tokens = output[:, batch["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
        hits += sum(a.strip() == row["completion"] for a, row in zip(answers, group, strict=True))
    return hits / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    started = time.perf_counter()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dtype = torch.bfloat16 if bf16 else torch.float32
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    train(model, tokenizer, read_rows(args.train), bf16)
    model.save_pretrained(str(args.output))
    seconds = time.perf_counter() - started
    print(f"peer trained in {seconds:.0f} s", flush=True)
    score = exact_match(model.eval(), tokenizer, read_rows(args.validation), bf16)
    print(json.dumps({"seconds": seconds, "exact_match": score}))


if __name__ == "__main__":
    main()
