"""Writes a GGUF file of a real model's shape, filled with random blocks, a piece at a time."""

import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

DEVIATION = 0.02
ALIGNMENT = 32
POOL_BYTES = 1 << 22


@dataclass(frozen=True)
class Shape:
    architecture: str
    pre_tokenizer: str
    blocks: int
    hidden: int
    feed_forward: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    # With experts, `feed_forward` is the width of each.
    experts: int = 0
    chosen_experts: int = 0


QWEN3_0_6B = Shape("qwen3", "qwen2", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True)
QWEN3_30B_A3B = Shape("qwen3moe", "qwen2", 48, 2048, 768, 32, 4, 128, 151_936, False, 128, 8)
LLAMA_3_8B = Shape("llama", "llama-bpe", 32, 4096, 14_336, 32, 8, 128, 128_256, tied=False)


@dataclass(frozen=True)
class Type:
    number: int
    values: int
    size: int
    # Where a block has an f16 factor, and what gives its random codes a mean of 0 and a deviation
    # of about 1.
    factors: tuple[tuple[int, float], ...] = ()

    def bytes_of(self, sizes: tuple[int, ...]) -> int:
        return math.prod(sizes) // self.values * self.size


F32 = Type(0, 1, 4)
# Random where F32 is ones, so that tokens spread over the experts.
ROUTER = Type(0, 1, 4, ((0, 1),))
F16 = Type(1, 1, 2)
BF16 = Type(30, 1, 2)
Q8_0 = Type(8, 32, 34, ((0, 1 / 74),))
Q4_K = Type(12, 256, 144, ((0, 1 / 260), (2, 7.5 / 260)))
Q6_K = Type(14, 256, 210, ((208, 1 / 1370),))

# Gives a matrix's type from its name and its block, which is -1 outside the blocks.
Recipe = Callable[[str, int], Type]
Tensor = tuple[str, tuple[int, ...], Type]


def q4_k_m(shape: Shape) -> Recipe:
    """Q6_K for the head, and for values and down projections at both ends and every third block."""
    edge = shape.blocks // 8

    def choose(name: str, block: int) -> Type:
        favoured = block < edge or block >= 7 * shape.blocks // 8 or (block - edge) % 3 == 2
        if name == "ffn_gate_inp":
            return ROUTER
        finer = favoured and name in ("attn_v", "ffn_down", "ffn_down_exps")
        return Q6_K if name == ("token_embd" if shape.tied else "output") or finer else Q4_K

    return choose


def random_pool(kind: Type) -> bytes:
    """Whole blocks, which a tensor repeats. Norms are ones."""
    generator = np.random.default_rng(0)
    count = POOL_BYTES // kind.size
    if kind == F32:
        return np.ones(count, np.float32).tobytes()
    if kind == ROUTER:
        return (DEVIATION * generator.standard_normal(count, np.float32)).tobytes()
    if kind == F16:
        return (DEVIATION * generator.standard_normal(count)).astype(np.float16).tobytes()
    if kind == BF16:
        values = DEVIATION * generator.standard_normal(count, np.float32)
        return values.view(np.uint16)[1::2].tobytes()
    blocks = generator.integers(0, 256, (count, kind.size), np.uint8)
    for offset, factor in kind.factors:
        blocks[:, offset : offset + 2] = np.array([DEVIATION * factor], np.float16).view(np.uint8)
    return blocks.tobytes()


def tensors(shape: Shape, recipe: Recipe) -> Iterator[Tensor]:
    """Each tensor's name, its sizes with the row's length first, and its type."""
    hidden, width = shape.hidden, shape.feed_forward
    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    outer = {"token_embd": (hidden, shape.vocabulary), "output_norm": (hidden,)}
    if not shape.tied:
        outer["output"] = (hidden, shape.vocabulary)
    inner: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_q": (hidden, queries),
        "attn_k": (hidden, keys),
        "attn_v": (hidden, keys),
        "attn_output": (queries, hidden),
        "ffn_norm": (hidden,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    if shape.experts:
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            inner[f"{name}_exps"] = (*inner.pop(name), shape.experts)
        inner["ffn_gate_inp"] = (hidden, shape.experts)
    if shape.architecture.startswith("qwen3"):
        inner |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    for block in range(-1, shape.blocks):
        for name, sizes in (outer if block < 0 else inner).items():
            prefix = "" if block < 0 else f"blk.{block}."
            yield f"{prefix}{name}.weight", sizes, recipe(name, block) if sizes[1:] else F32


Value = int | float | str | list[int] | list[str]


def tokenizer(shape: Shape) -> dict[str, Value]:
    """Byte-level BPE of the real size: every byte, then pairs and triples, then one end token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    singles = [chr(code) for code in [*visible, *range(256, 512 - len(visible))]]
    pairs = map("".join, itertools.product(singles, repeat=2))
    triples = map("".join, itertools.product(singles, repeat=3))
    merged = list(itertools.islice(itertools.chain(pairs, triples), shape.vocabulary - 257))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": shape.pre_tokenizer,
        "tokenizer.ggml.tokens": [*singles, *merged, "<|end|>"],
        "tokenizer.ggml.token_type": [1] * (shape.vocabulary - 1) + [3],
        "tokenizer.ggml.merges": [f"{token[:-1]} {token[-1]}" for token in merged],
        "tokenizer.ggml.bos_token_id": shape.vocabulary - 1,
        "tokenizer.ggml.eos_token_id": shape.vocabulary - 1,
    }


def metadata(shape: Shape) -> dict[str, Value]:
    own: dict[str, Value] = {
        "block_count": shape.blocks,
        "context_length": 8192,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.key_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500_000.0,
    }
    if shape.experts:
        own["expert_count"] = shape.experts
        own["expert_used_count"] = shape.chosen_experts
        own["expert_feed_forward_length"] = shape.feed_forward
    model = {f"{shape.architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": shape.architecture, **model, **tokenizer(shape)}


def packed_text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def packed_value(value: Value) -> bytes:
    """With the number of its type: u32, f32, string, or an array of i32 or of strings."""
    if isinstance(value, str):
        return struct.pack("<I", 8) + packed_text(value)
    if not isinstance(value, list):
        return (
            struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)
        )
    head = struct.pack("<IIQ", 9, 8 if isinstance(value[0], str) else 5, len(value))
    items = (packed_text(i) if isinstance(i, str) else struct.pack("<i", i) for i in value)
    return head + b"".join(items)


def align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))


def write(path: Path, shape: Shape, recipe: Recipe) -> Path:
    return write_file(path, metadata(shape), list(tensors(shape, recipe)))


def write_adapter(path: Path, shape: Shape, rank: int, number: int) -> Path:
    """LoRA on the linear layers of a dense model's blocks. Each `number` has other values."""
    listed: list[Tensor] = []
    for name, sizes, _ in tensors(shape, lambda *_: F16):
        if name.startswith("blk.") and len(sizes) == 2:
            listed += [
                (f"{name}.lora_a", (sizes[0], rank), F16),
                (f"{name}.lora_b", (rank, sizes[1]), F16),
            ]
    entries: dict[str, Value] = {
        "general.architecture": shape.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(rank),
    }
    return write_file(path, entries, listed, number)


def write_file(path: Path, entries: dict[str, Value], listed: list[Tensor], first: int = 0) -> Path:
    pools = {kind: random_pool(kind) for kind in {kind for _, _, kind in listed}}
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(entries)))
        for key, value in entries.items():
            file.write(packed_text(key) + packed_value(value))
        offset = 0
        for name, sizes, kind in listed:
            layout = f"<I{len(sizes)}QIQ"
            file.write(
                packed_text(name) + struct.pack(layout, len(sizes), *sizes, kind.number, offset)
            )
            offset += kind.bytes_of(sizes) + -kind.bytes_of(sizes) % ALIGNMENT
        for index, (_, sizes, kind) in enumerate(listed, first):
            align(file)
            # Each tensor starts at a block of its own, so that no two are alike.
            pool = memoryview(pools[kind])[index * kind.size :]
            for done in range(0, kind.bytes_of(sizes), len(pool)):
                file.write(pool[: kind.bytes_of(sizes) - done])
    return path
