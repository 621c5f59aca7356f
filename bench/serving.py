"""Serving speed, beside llama-server built for this processor, on the same file and threads."""

import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import random_gguf
from harness import BENCH, Setup, report

CLIENTS = 16
RANK = 16
PROMPT_TOKENS = 512
SHORT_PROMPT_TOKENS = 8
DECODED_TOKENS = 64
BATCH_TOKENS = 32
ROUNDS = 5
SHAPE = random_gguf.QWEN3_0_6B
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graft"


@dataclass(frozen=True)
class Server:
    port: int
    # The fields that choose an adapter, or for None the base model.
    choose: Callable[[int | None], dict[str, object]]

    def call(self, route: str, body: object = None) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(
                "POST" if data else "GET", route, data, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise ConnectionError(text)
        return text

    def complete(self, prompt_tokens: int, tokens: int, adapter: int | None) -> None:
        """No two prompts begin alike. The bias keeps a random model's answer valid text."""
        prompt = random.choices(range(SHAPE.vocabulary - 1), k=prompt_tokens)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logit_bias": {"64": 100}}
        usage = json.loads(self.call("/v1/completions", body | self.choose(adapter)))["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (prompt_tokens, tokens):
            raise SystemExit(f"A server did other work than it was asked for: {usage}")

    def seconds(
        self, prompt_tokens: int, tokens: int, adapters: Sequence[int | None] = (None,)
    ) -> float:
        """Until one client for each of `adapters` has its answer."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(adapters)) as clients:
            list(
                clients.map(lambda adapter: self.complete(prompt_tokens, tokens, adapter), adapters)
            )
        return time.perf_counter() - started

    def step_seconds(
        self, tokens: int, adapters: Sequence[int | None], prompt_tokens: int = SHORT_PROMPT_TOKENS
    ) -> float:
        """From how much longer a long answer takes than one of a single token."""
        short, long = (self.seconds(prompt_tokens, n, adapters) for n in (1, 1 + tokens))
        return (long - short) / tokens


@contextlib.contextmanager
def running(
    command: Sequence[object], choose: Callable[[int | None], dict[str, object]], log: Path
) -> Iterator[Server]:
    """Once it has given its first token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1], choose)
    arguments = [str(part) for part in (*command, "--host", "127.0.0.1", "--port", server.port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        while process.poll() is None:
            with contextlib.suppress(ConnectionError):
                body = {"prompt": list(range(64, 64 + SHORT_PROMPT_TOKENS)), "max_tokens": 1}
                server.call("/v1/completions", body | {"logit_bias": {"64": 100}} | choose(None))
                break
            time.sleep(0.005)
        else:
            raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
        yield server
    finally:
        process.terminate()
        process.wait()


def reading_seconds(size: int, threads: int) -> float:
    """The best of several passes over that many bytes, shared among the threads."""
    parts = [np.ones(size // 4 // threads, np.int32) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return min(times)


class Comparison:
    def __init__(self, setup: Setup, model: Path, adapters: Sequence[Path]) -> None:
        self.setup = setup
        self.model = model
        self.adapters = adapters
        self.threads = setup.peak("f32")["threads"]

    def graft(self, *flags: object) -> contextlib.AbstractContextManager[Server]:
        command = [self.setup.build / "graft", "serve", self.model, "--served-model-name", "base"]
        return running(
            [*command, "--threads", self.threads, "--max-model-len", 1024, *flags],
            lambda adapter: {"model": "base" if adapter is None else self.adapters[adapter].stem},
            self.setup.work / "graft.log",
        )

    def peer(self, clients: int, *flags: object) -> contextlib.AbstractContextManager[Server]:
        command = [
            CACHE / "llama.cpp-native" / "bin" / "llama-server",
            "--model",
            self.model,
            "--offline",
        ]
        sizes = ["--threads", self.threads, "--parallel", clients, "--ctx-size", 1024 * clients]
        return running(
            [*command, *sizes, "--cache-ram", 0, *flags],
            lambda adapter: {} if adapter is None else {"lora": [{"id": adapter, "scale": 1}]},
            self.setup.work / "peer.log",
        )

    @staticmethod
    def compare(
        label: str,
        servers: Sequence[Server],
        speed: Callable[[Server], float],
        rounds: int = ROUNDS,
    ) -> None:
        """The two take turns, so that a change in the machine's speed meets both."""
        speeds = zip(*([speed(server) for server in servers] for _ in range(rounds)), strict=True)
        ours, theirs = map(statistics.median, speeds)
        report(label, f"{ours:,.1f} tokens/s against {theirs:,.1f}: {ours / theirs:.2f}")

    def one_stream(self) -> None:
        with self.graft() as ours, self.peer(1) as theirs:
            self.compare(
                "decoding", (ours, theirs), lambda s: 1 / s.step_seconds(DECODED_TOKENS, [None])
            )
            self.compare(
                f"decoding after {PROMPT_TOKENS} tokens",
                (ours, theirs),
                lambda s: 1 / s.step_seconds(DECODED_TOKENS, [None], PROMPT_TOKENS),
                rounds=3,
            )
            self.compare(
                "reading a prompt",
                (ours, theirs),
                lambda s: PROMPT_TOKENS / s.seconds(PROMPT_TOKENS, 1),
            )

    def many_adapters(self) -> None:
        each = range(CLIENTS)
        pool = ("--adapter-dir", self.adapters[0].parent, "--max-loras", CLIENTS)
        loaded = ("--lora", ",".join(map(str, self.adapters)), "--lora-init-without-apply")
        with self.graft(*pool) as ours, self.peer(CLIENTS, *loaded) as theirs:
            ours.seconds(1, 1, each)
            self.compare(
                f"{CLIENTS} clients, {CLIENTS} adapters",
                (ours, theirs),
                lambda s: (
                    CLIENTS * BATCH_TOKENS / s.seconds(SHORT_PROMPT_TOKENS, BATCH_TOKENS, each)
                ),
                rounds=1,
            )
        for max_rank in (64, RANK):
            with self.graft(*pool, "--max-lora-rank", max_rank) as ours:
                self.adapters_share(ours, max_rank)

    def adapters_share(self, server: Server, max_rank: int) -> None:
        kinds: list[Sequence[int | None]] = [[None] * CLIENTS, range(CLIENTS)]
        server.seconds(1, 1, kinds[1])
        steps = [[server.step_seconds(8, kind) for kind in kinds] for _ in range(ROUNDS)]
        plain, adapted = map(min, zip(*steps, strict=True))
        reading = reading_seconds(sum(path.stat().st_size for path in self.adapters), self.threads)
        report(
            f"a step, in slots of rank {max_rank}",
            f"{1000 * plain:.0f} ms, and the adapters add {1000 * (adapted - plain):.1f}; "
            f"reading them takes {1000 * reading:.1f}: {(adapted - plain) / reading:.2f}",
        )


def run(setup: Setup) -> None:
    subprocess.run([BENCH.parent / "scripts" / "setup", "peer"], check=True)
    folder = setup.work / "adapters"
    folder.mkdir(exist_ok=True)
    adapters = [
        random_gguf.write_adapter(folder / f"{i}.gguf", SHAPE, RANK, i) for i in range(CLIENTS)
    ]
    recipes: dict[str, random_gguf.Recipe] = {
        "Q8_0": lambda *_: random_gguf.Q8_0,
        "Q4_K_M": random_gguf.q4_k_m(SHAPE),
    }
    for name, recipe in recipes.items():
        report("weights", name)
        comparison = Comparison(
            setup, random_gguf.write(setup.work / f"{name}.gguf", SHAPE, recipe), adapters
        )
        comparison.one_stream()
        comparison.many_adapters()
