"""Many adapters through few slots, with replacements and disconnects throughout.

GRAFT_CHURN="ADAPTERS CLIENTS SECONDS" sets its size; `make churn` runs the long form.
"""

import collections
import contextlib
import http.client
import json
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import torch
from edited_models import load
from safetensors.torch import save_file
from servers import eventually

ADAPTERS, CLIENTS, SECONDS = map(int, os.environ.get("GRAFT_CHURN", "40 32 5").split())
# Long enough to share a page, which a stale cache would serve to the wrong adapter.
PROMPT = [7 + 5 * i % 300 for i in range(70)]
TOKENS = 6


def write_adapters(model, templates, folder):
    """Each with its own values. Gives PEFT's greedy tokens and their log-probabilities for each."""
    references = [load(model, template) for template in templates]
    generator = torch.Generator().manual_seed(0)
    expected = []
    for index in range(ADAPTERS):
        reference = references[index % len(templates)]
        for weight in reference.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.1, generator=generator)
        (folder / str(index)).mkdir(parents=True)
        shutil.copy(templates[index % len(templates)] / "adapter_config.json", folder / str(index))
        save_file(
            peft.get_peft_model_state_dict(reference),
            folder / str(index) / "adapter_model.safetensors",
        )
        tokens, scores = [], []
        with torch.no_grad():
            while len(tokens) < TOKENS:
                best = (
                    reference(torch.tensor([PROMPT + tokens])).logits[0, -1].log_softmax(-1).topk(2)
                )
                scores.append(best.values[0].item())
                # After a near tie, either token is right.
                if best.values[0] - best.values[1] < 1e-4:
                    break
                tokens.append(best.indices[0].item())
        expected.append((tokens, scores))
    return expected


class Churn:
    def __init__(self, served, expected):
        self.served = served
        self.expected = expected
        self.end = time.monotonic() + SECONDS
        self.counts = collections.Counter()
        self.lock = threading.Lock()
        # Each name's contents so far. The last is still loading while `settled` is behind.
        self.history = [[index] for index in range(ADAPTERS)]
        self.settled = [0] * ADAPTERS

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def pick(self, generator):
        """Half of the traffic goes to a few names, so that their replacements meet streams."""
        return generator.randrange(4 if generator.random() < 0.5 else ADAPTERS)

    def replace(self):
        generator = random.Random(-1)
        while time.monotonic() < self.end:
            name, content = self.pick(generator), generator.randrange(ADAPTERS)
            self.history[name].append(content)
            status, answer = self.served.load(str(name), str(content), load_inplace=True)
            assert status == 200, answer
            self.settled[name] += 1
            self.count("replacements")
            time.sleep(0.02)

    def is_from(self, content, tokens, scores):
        wanted_tokens, wanted_scores = self.expected[content]
        return tokens[: len(wanted_tokens)] == wanted_tokens and all(
            abs(ours - theirs) < 1e-4 for ours, theirs in zip(scores, wanted_scores, strict=False)
        )

    def ask(self, connection, generator):
        name, leaves = self.pick(generator), generator.random() < 0.1
        stream = generator.random() < 0.5
        oldest = self.settled[name]
        body = {
            "model": str(name),
            "prompt": PROMPT,
            "temperature": 0,
            "logprobs": 0,
            "stream": stream,
        }
        body |= {
            "max_tokens": 400 if leaves else TOKENS,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        connection.request("POST", "/v1/completions", json.dumps(body))
        if leaves:
            time.sleep(generator.random() * 0.2)
            connection.close()
            return self.count("disconnects")
        response = connection.getresponse()
        text = response.read().decode()
        assert response.status == 200, text
        chunks = (
            [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]]
            if stream
            else [text]
        )
        parts = [json.loads(chunk)["choices"][0] for chunk in chunks]
        tokens = [token for part in parts for token in part["token_ids"]]
        scores = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
        assert len(tokens) == TOKENS
        assert any(self.is_from(content, tokens, scores) for content in self.history[name][oldest:])
        return self.count("answers")

    def client(self, seed):
        generator = random.Random(seed)
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.served.port)
        ) as connection:
            while time.monotonic() < self.end:
                self.ask(connection, generator)


def test_no_wrong_answer_and_no_failure(serve, tiny_model, tiny_adapter, tmp_path):
    model = tiny_model("mistral")
    templates = [
        tiny_adapter(model, r=16),
        tiny_adapter(model, r=3, target_modules=("v_proj", "up_proj")),
    ]
    expected = write_adapters(model, templates, tmp_path / "adapters")
    served = serve(model, "--adapter-dir", tmp_path / "adapters", "--max-loras", 8, "--threads", 2)
    churn = Churn(served, expected)
    assert not any(churn.is_from(index + 1, *answer) for index, answer in enumerate(expected[:-1]))
    memory = []
    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        tasks = [
            threads.submit(churn.replace),
            *(threads.submit(churn.client, i) for i in range(CLIENTS)),
        ]
        for _ in range(5):
            time.sleep(SECONDS / 5)
            memory.append(served.private_bytes() // 10**6)
    for task in tasks:
        task.result()
    print(dict(churn.counts), f"{served.metric('lora_loads_total'):.0f} loads, {memory} MB")
    assert churn.counts.keys() == {"answers", "disconnects", "replacements"}
    assert served.metric("lora_evictions_total") > 0
    eventually(lambda: served.metric("cache_pages_held") == 0)
    eventually(lambda: {state for _, state in served.slots()} == {"serving"})
    # A shorter run is still filling the cache.
    if SECONDS >= 300:
        assert memory[-1] <= 1.05 * memory[1]
