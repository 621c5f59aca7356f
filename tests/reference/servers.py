"""Runs `graft serve` on a free port of the loopback address, and talks to it."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from prometheus_client.parser import text_string_to_metric_families

try:
    import openai
except ModuleNotFoundError:
    # scripts/gpu-check does without. A test that uses the client then fails.
    openai = None

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 0}
WITH_TOKENS = {"return_token_ids": True}
ENDLESS = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


def keyless_environment():
    return {k: v for k, v in os.environ.items() if k not in ("GRAFT_API_KEY", "GRAFT_ADMIN_KEY")}


class Listening:
    """A command that prints its address and runs until it is stopped."""

    def __init__(self, command, log, env):
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=keyless_environment() | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        with self.process.stdout as output:
            line = output.readline()
        assert line.startswith("Listening on http://127.0.0.1:"), log.read_text()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self.address = f"127.0.0.1:{self.port}"

    def close(self):
        """It must still be running, and must stop cleanly."""
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            try:
                assert self.process.wait(120) == 130, self.log.read_text()[-4000:]
            finally:
                self.process.kill()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def request(self, route, body=None, headers=None, method=None):
        """The status, and the body: parsed if it is JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(
                method or ("GET" if body is None else "POST"), route, data, headers or {}
            )
            response = connection.getresponse()
            text = response.read().decode()
        is_json = text and response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def refusal(self, route, body=None, status=400, **options):
        actual, answer = self.request(route, body, **options)
        assert actual == status, answer
        assert answer["error"].keys() == {"message", "type", "param", "code"}
        return answer["error"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cpu_ticks(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])


class Served(Listening):
    def __init__(self, program, log, model, flags, env):
        precision = () if "--precision" in flags else ("--precision", "f32")
        port = () if "--port" in flags else ("--port", 0)
        usual = (*port, "--threads", 1, "--served-model-name", "base", *precision)
        super().__init__((program, "serve", model, *usual, *flags), log, env)
        self.client = self.client_with("none") if openai else None

    def client_with(self, key):
        # Straight to the server, whatever proxy is set.
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def close(self):
        if self.client:
            self.client.close()
        super().close()

    def load(self, name, path, **options):
        body = {"lora_name": name, "lora_path": str(path), **options}
        return self.request("/v1/load_lora_adapter", body)

    def metric(self, name):
        samples = (
            s
            for f in text_string_to_metric_families(self.request("/metrics")[1])
            for s in f.samples
        )
        (value,) = (sample.value for sample in samples if sample.name == f"graft_{name}")
        return value

    def slots(self):
        slots = self.request("/v1/lora_slots")[1]["data"]
        return sorted((slot["name"], slot["state"]) for slot in slots if slot["state"] != "free")

    def private_bytes(self):
        return self.memory("RssAnon")

    def memory(self, field):
        fields = dict(
            line.split(":")
            for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        )
        return 1024 * int(fields[field].split()[0])

    def complete(self, model, prompt, **options):
        """Greedy by default, with the tokens and their log-probabilities."""
        extra = WITH_TOKENS | options.pop("extra_body", {})
        options = GREEDY | options
        return self.client.completions.create(
            model=model, prompt=prompt, extra_body=extra, **options
        )

    def complete_without_client(self, model, prompt, **options):
        body = GREEDY | WITH_TOKENS | {"model": model, "prompt": prompt} | options
        status, answer = self.request("/v1/completions", body)
        assert status == 200, answer
        return json.loads(json.dumps(answer), object_hook=lambda fields: SimpleNamespace(**fields))


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def next_logprobs(reference, tokens, first_position=0):
    """[tokens, vocabulary], from one pass without a cache."""
    positions = first_position + torch.arange(len(tokens))
    with torch.no_grad():
        output = reference(
            input_ids=torch.tensor([tokens]), position_ids=positions[None], use_cache=False
        )
    return output.logits[0].log_softmax(-1)


def assert_greedy(reference, prompt, choice):
    """Each token is the reference's likeliest, to within rounding, and has its log-probability."""
    answer = choice.token_ids
    table = next_logprobs(reference, prompt + answer[:-1])[len(prompt) - 1 :]
    expected = table.gather(1, torch.tensor(answer)[:, None])[:, 0]
    actual = torch.tensor(choice.logprobs.token_logprobs[-len(answer) :])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert (table.max(1).values - expected).max() < 1e-4
