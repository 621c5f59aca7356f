"""Adapters on their way from a store or a trainer into a running server."""

import contextlib
import http.client
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from harness import BENCH, Setup, measure, peer_threads, report
from serving import CACHE, SHORT_PROMPT_TOKENS, Server, running

PROVIDERS = ("tcp", "shm")
VERSIONS = 15
# The first ones load libfabric, connect and touch each slot's pages.
WARM_UP = 3


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


@contextlib.contextmanager
def started(*command: object) -> Iterator[subprocess.Popen[str]]:
    arguments = [str(part) for part in command]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def pulls(setup: Setup) -> None:
    data = setup.random_rows(1, 16)
    for rank in (16, 64):
        setup.train(f"shelf/{rank}", data, "--rank", rank, "--steps", 2, "--warmup", 0)
    for provider in PROVIDERS:
        shelf = (setup.work / "shelf", "--port", 0, "--fabric", provider)
        with started(setup.build / "graft", "store", *shelf) as store:
            assert store.stdout
            address = store.stdout.readline().strip().rpartition("/")[2]
            for rank in (16, 64):
                tool = (setup.build / "tests" / "pull_tool", "time", setup.model, "auto", 64)
                times = measure([*tool, "all-linear", provider, address, rank]).last_json()
                whole, landing = (statistics.median(times[part]) for part in ("whole", "landing"))
                reads = min(map(statistics.median, times["reads"].values()))
                rates = [f"{times['bytes'] / each / 1e9:.1f}" for each in (whole, reads, landing)]
                report(
                    f"{provider}, rank {rank}, {times['bytes'] / 1e6:.0f} MB",
                    f"{milliseconds(whole)}: {rates[0]} GB/s, against {rates[1]} for bare reads "
                    f"and {rates[2]} for landing: {max(reads, landing) / whole:.0%}",
                )


def first_token(server: Server, **fields: object) -> str:
    """The version that answered."""
    prompt = random.choices(range(100, 40_000), k=SHORT_PROMPT_TOKENS)
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields
    return str(json.loads(server.call("/v1/completions", body))["system_fingerprint"])


def versions(server: Server, run: Path) -> Iterator[tuple[float, float, str]]:
    """As each lands: when its step ended, how long training waited for the copy, and its name."""
    seen = 0
    while True:
        time.sleep(0.002)
        # The slots are asked for only once a step has ended, to leave the cores alone.
        log = run / "metrics.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        if len(lines) == seen:
            continue
        seen, logged, copy = (
            len(lines),
            log.stat().st_mtime,
            json.loads(lines[-1])["publish_seconds"],
        )
        while True:
            slots = json.loads(server.call("/v1/lora_slots"))["data"]
            if landed := [slot for slot in slots if (slot["step"] or 0) >= seen]:
                yield logged - copy, copy, landed[0]["system_fingerprint"]
                break
            time.sleep(0.001)


def token_times(server: Server, until: float) -> list[float]:
    body = {"model": "base", "prompt": [1], "max_tokens": 200, "ignore_eos": True, "stream": True}
    times = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        while time.time() < until:
            connection.request("POST", "/v1/completions", json.dumps(body | {"logprobs": 0}))
            times += [time.time() for line in connection.getresponse() if b"choices" in line]
    return times


class Publishing:
    """The trainer has the first core and the server the second."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.cores = [("taskset", "-c", core) for core in sorted(os.sched_getaffinity(0))[:2]]
        self.run = setup.work / "live"

    @contextlib.contextmanager
    def both(self, provider: str) -> Iterator[Server]:
        graft, fabric = self.setup.build / "graft", ("--fabric", provider)
        serve = (*self.cores[1], graft, "serve", self.setup.model, "--served-model-name", "base")
        with running(
            (*serve, *fabric, "--state-dir", self.run.with_suffix(f".{provider}")),
            lambda _: {"model": "base"},
            self.run.with_suffix(".log"),
        ) as server:
            shutil.rmtree(self.run, ignore_errors=True)
            job = (self.setup.model, self.setup.random_rows(64, 128), "-o", self.run)
            flags = ("--batch-size", 1, "--steps", 10**6, "--warmup", 0, "--publish-every", 1)
            publish = ("--publish", f"127.0.0.1:{server.port}", *fabric)
            with started(*self.cores[0], graft, "train", *job, *flags, *publish):
                yield server

    def latency(self, server: Server) -> float:
        delays, copies = [], []
        for ended, copy, version in versions(server, self.run):
            if first_token(server, model="live") == version:
                delays.append(time.time() - ended)
                copies.append(copy)
            if len(delays) == WARM_UP + VERSIONS:
                break
        steady = delays[WARM_UP:]
        report("  training waits", milliseconds(statistics.median(copies[WARM_UP:])))
        report(
            "  from the step to its first token",
            f"{milliseconds(statistics.median(steady))}, at most {milliseconds(max(steady))}; "
            f"the run's first version {milliseconds(delays[0])}",
        )
        return statistics.median(steady)

    def gaps(self, server: Server) -> None:
        """Each step brings a swap, so the longest gap of a step's time has one in it."""
        log = self.run / "metrics.jsonl"
        step = statistics.median(json.loads(x)["seconds"] for x in log.read_text().split("\n")[:-1])
        gaps = [
            (end, end - start)
            for start, end in pairwise(token_times(server, time.time() + VERSIONS * step))
        ]
        longest: dict[int, float] = {}
        for end, gap in gaps:
            longest[int(end / step)] = max(gap, longest.get(int(end / step), 0))
        usual, worst = (
            statistics.median(gap for _, gap in gaps),
            statistics.median(longest.values()),
        )
        report(
            "  another stream's gap in a swap",
            f"{milliseconds(worst)} against its usual {milliseconds(usual)}: {worst / usual:.2f}",
        )

    def peer(self) -> Sequence[float]:
        """The medians of saving, converting, and starting up to the first token."""
        model, adapter = self.setup.work / "base.gguf", self.setup.work / "peer-adapter.gguf"
        self.setup.graft("export", self.setup.model, "-o", model, "--format", "gguf", "--overwrite")
        script = (*self.cores[0], sys.executable, BENCH / "fabric_peer.py", self.setup.model)
        times = measure([*script, self.run, self.setup.work / "saved", adapter], peer_threads(1))
        program = CACHE / "llama.cpp-native" / "bin" / "llama-server"
        flags = ("--model", model, "--lora", adapter, "--offline", "--no-warmup", "--threads", 1)
        command = (*self.cores[1], program, *flags, "--parallel", 1, "--ctx-size", 1024)
        restarts = []
        for _ in range(7):
            begun = time.perf_counter()
            with running(command, lambda _: {}, self.setup.work / "peer.log"):
                restarts.append(time.perf_counter() - begun)
        return [*times.last_json(), statistics.median(restarts)]


def publishing(setup: Setup) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        print("  This needs two cores.")
        return
    subprocess.run([BENCH.parent / "scripts" / "setup", "peer"], check=True)
    bench = Publishing(setup)
    ours = {}
    for provider in PROVIDERS:
        print(f"  {provider}")
        with bench.both(provider) as server:
            ours[provider] = bench.latency(server)
            bench.gaps(server)
    saving, converting, restarting = bench.peer()
    parts = zip(("save", "convert", "restart"), (saving, converting, restarting), strict=True)
    report("PEFT and llama-server", ", ".join(f"{name} {milliseconds(t)}" for name, t in parts))
    for provider, seconds in ours.items():
        report(
            f"  {provider} takes", f"1/{(saving + converting + restarting) / seconds:.1f} of that"
        )
