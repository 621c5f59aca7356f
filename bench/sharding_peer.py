"""Full tuning in PyTorch's FSDP over gloo. The first rank prints a JSON line for each step."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("precision", choices=["f32", "bf16"])
    parser.add_argument("--rows", type=int, required=True, help="of each rank's step")
    parser.add_argument("--store", type=Path, required=True, help="a file to meet in")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{key}"]) for key in ("RANK", "SIZE"))
    dist.init_process_group("gloo", f"file://{args.store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    # Its gradients then travel in bf16 too, where Graft's stay f32.
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.precision == "bf16" else None)
    for block in model.model.layers:
        if args.compile:
            block.compile()
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0.0, fused=True)

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    for step in torch.tensor(rows).split(ranks * args.rows):
        ids = step.chunk(ranks)[rank]
        started = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        seconds = time.perf_counter() - started
        if rank == 0:
            print(json.dumps({"loss": mean.item(), "seconds": seconds}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
