"""Trains the demo's adapter while a client keeps asking a running server about held-out requests.

    make build && python3 examples/live_training.py

Further arguments go to `graft train`. It needs only Python's standard library.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).resolve().parent
GRAFT = EXAMPLES.parent / os.environ.get("GRAFT_BUILD", "build") / "graft"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Reply with one smart home command."
NAME = "home"
CLIENTS = 20
# The trainer and the server share the machine.
THREADS = str(max(1, len(os.sched_getaffinity(0)) // 2))


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = (EXAMPLES / "home-test.jsonl").read_text().splitlines()
        self.rows = [json.loads(line) for line in lines]
        self.requests = 0
        self.failures = 0

    def call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {os.environ.get('GRAFT_API_KEY', 'none')}"}
        with self.opener.open(urllib.request.Request(self.url + route, data, headers)) as reply:
            return json.load(reply)

    def answer(self, model: str, prompt: str) -> tuple[str, str] | None:
        """The text, and the version that gave it."""
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16}
        try:
            reply = self.call("/v1/chat/completions", body)
        except urllib.error.URLError as error:
            print(f"A request failed: {error}", file=sys.stderr)
            return None
        return reply["choices"][0]["message"]["content"].strip(), reply["system_fingerprint"]

    def score(self) -> float:
        """Asks about every row: the adapter once the server has one, and until then the base."""
        names = [model["id"] for model in self.call("/v1/models")["data"]]
        model = NAME if NAME in names else MODEL
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = list(clients.map(lambda row: self.answer(model, row["prompt"]), self.rows))
        self.requests += len(answers)
        self.failures += answers.count(None)
        answered = [(*got, row) for got, row in zip(answers, self.rows, strict=True) if got]
        score = sum(text == row["completion"] for text, _, row in answered) / len(self.rows)
        versions = " ".join(dict.fromkeys(version for _, version, _ in answered))
        print(f"{score:6.1%} right, from {model} in {versions}", flush=True)
        return score


def train_and_ask(url: str, output: str) -> bool:
    client = Client(url)
    first = client.score()
    job = ["--config", "examples/home.yaml", "-o", output, "--threads", THREADS]
    publish = ["--publish", url, "--publish-name", NAME]
    command = [str(GRAFT), "train", *job, *publish, *sys.argv[1:]]
    with subprocess.Popen(command, cwd=EXAMPLES.parent) as trainer:
        while trainer.poll() is None:
            client.score()
    last = client.score()
    print(f"{first:.1%} before, {last:.1%} after; {client.failures} of {client.requests} failed")
    return trainer.returncode == 0 and client.failures == 0 and last > first


def main() -> int:
    command = [str(GRAFT), "serve", MODEL, "--port", "0", "--threads", THREADS]
    with (
        tempfile.TemporaryDirectory() as output,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        assert server.stdout
        try:
            url = server.stdout.readline().removeprefix("Listening on ").strip()
            return 0 if url and train_and_ask(url, output) else 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
