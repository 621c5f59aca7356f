"""llama.cpp's programs and Ollama, where `scripts/setup reference` puts them."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request

from llama_cpp_source import CACHE

# Requests go straight to the server that a test started, whatever proxy is set.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    """The path of "llama-quantize", "llama-gguf-split", "llama-server" or "ollama"."""
    path = CACHE / ("ollama" if name == "ollama" else "llama.cpp") / "bin" / name
    assert path.exists(), f"{path} is missing; run scripts/setup reference"
    return path


def run(name, *arguments, **options):
    """Runs a program, which must succeed, and returns what it printed."""
    command = [str(part) for part in (program(name), *arguments)]
    process = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
        **options,
    )
    assert process.returncode == 0, f"{' '.join(command)}\n{process.stderr[-4000:]}"
    return process.stdout


def quantize(source, output, kind, *flags):
    """`kind` is a name such as "Q4_K_M". With "--pure", every matrix gets that one type."""
    run("llama-quantize", *flags, source, output, kind, 1)
    return output


class Server:
    """A server of the test's own, on a free port of the loopback address."""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def ask(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{route}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with DIRECT.open(request, timeout=300) as answer:
            return json.load(answer)

    @contextlib.contextmanager
    def running(self, command, environment, ready_route, log):
        with log.open("w") as output:
            process = subprocess.Popen(
                [str(part) for part in command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 300
            while not self.answers(ready_route):
                assert process.poll() is None, log.read_text(errors="replace")[-4000:]
                assert time.monotonic() < deadline, f"{command[0]} never answered"
                time.sleep(0.05)
            yield self
        finally:
            process.terminate()
            process.wait()

    def answers(self, route):
        try:
            self.ask(route)
        except OSError:
            return False
        return True


def llama_server(model, folder, *flags):
    """A context in which llama-server runs `model`. Its log goes into `folder`."""
    server = Server()
    address = ["--host", "127.0.0.1", "--port", server.port, "--offline"]
    modest = ["--threads", 1, "--ctx-size", 256, "--parallel", 1, "--no-warmup"]
    command = [program("llama-server"), "--model", model, *address, *modest, *flags]
    environment = {"HOME": str(folder), "OMP_NUM_THREADS": "1"}
    return server.running(command, environment, "/health", folder / "llama-server.log")


class Ollama(Server):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = {
            "PATH": os.defpath,
            "HOME": str(folder),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
        }

    def serving(self):
        """A context in which it runs, with its home and its models in the folder."""
        command = [program("ollama"), "serve"]
        return self.running(command, self.environment, "/api/version", self.folder / "ollama.log")

    def create(self, name, modelfile):
        run("ollama", "create", name, "--file", modelfile, env=self.environment)
