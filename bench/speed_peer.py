"""LoRA steps in transformers + PEFT, over a file of token ids. Prints a JSON line for each."""

import argparse
import json
import signal
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("precision", choices=["f32", "bf16"])
    parser.add_argument("--rows", type=int, required=True, help="rows a step")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--step-limit", type=int, default=0, help="seconds, then SIGALRM")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--compile-limit", type=int, default=0, help="for the step that compiles")
    parser.add_argument("--targets", default="all-linear", help="as Graft names them")
    parser.add_argument("--experts", help="transformers' experts_implementation")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    bf16 = args.precision == "bf16"
    dtype = torch.bfloat16 if bf16 else torch.float32
    base = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, experts_implementation=args.experts
    )
    names = args.targets.split(",")
    modules = [name for name in names if name != "experts"]
    lora = LoraConfig(
        r=args.rank,
        lora_alpha=2 * args.rank,
        target_modules="all-linear" if modules == ["all-linear"] else modules,
        target_parameters=EXPERTS if "experts" in names else None,
    )
    model = get_peft_model(base.to(args.device), lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0.0, fused=True)
    forward = torch.compile(model) if args.compile else model

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    for step, ids in enumerate(torch.tensor(rows, device=args.device).split(args.rows)):
        # With no handler, the alarm ends the process even in the middle of a kernel.
        signal.alarm(args.compile_limit if args.compile and step == 0 else args.step_limit)
        started = time.perf_counter()
        with torch.autocast(args.device, dtype=torch.bfloat16, enabled=bf16):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        print(json.dumps({"loss": loss.item(), "seconds": seconds}), flush=True)
    signal.alarm(0)


if __name__ == "__main__":
    main()
