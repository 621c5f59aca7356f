"""The server's limits, its keys, and how it stops."""

import contextlib
import http.client
import json
import resource
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import ENDLESS, eventually

TEXT = "/v1/completions"
# Unseeded sampling may draw the end token first.
ASK = {"model": "base", "prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
FOREVER = ASK | {"max_tokens": 100_000}


@pytest.fixture
def model(tiny_model):
    return tiny_model("mistral", max_position_embeddings=200_000)


def head(*lines, version="1.1"):
    return "\r\n".join([f"POST {TEXT} HTTP/{version}", "Host: localhost", *lines, "", ""]).encode()


def posted(body, **options):
    data = json.dumps(body).encode()
    return head(f"Content-Length: {len(data)}", **options) + data


def response_to(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def status_of(served, sent):
    with served.connect() as connection:
        connection.sendall(sent)
        return response_to(connection).status


def test_what_is_malformed_or_too_large(serve, model):
    served = serve(model)
    assert status_of(served, b"\x16\x03\x01 hello\r\n\r\n") == 400
    assert status_of(served, head("X: " + "x" * 20_000)) == 431
    assert status_of(served, head(f"Content-Length: {2**40}")) == 413
    chunked = head("Transfer-Encoding: chunked")
    assert status_of(served, chunked + (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9) == 413
    served.refusal(TEXT, b" " * (9 << 20), 413)
    assert "128" in served.refusal(TEXT, b"[" * 100_000)["message"]
    for body in (b"", b"{", b"[]", b'{"model": "\xff"}'):
        served.refusal(TEXT, body)
    served.refusal(TEXT, status=405)
    served.refusal("/chat/completions", ASK, 404)
    assert served.request(TEXT, ASK)[0] == 200


def test_every_form_of_a_request(serve, model):
    served = serve(model)
    data = json.dumps(ASK).encode()
    pieces = b"".join(b"1\r\n%c\r\n" % byte for byte in data) + b"0\r\n\r\n"
    assert status_of(served, head("Transfer-Encoding: chunked") + pieces) == 200
    assert served.request(f"{TEXT}?api-version=1", b"\xef\xbb\xbf" + data)[0] == 200
    assert served.request("/health", method="HEAD") == (200, "")
    with served.connect() as connection:
        connection.sendall(head(f"Content-Length: {len(data)}", "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(data + posted(ASK | {"stream": True}, version="1.0"))
        with connection.makefile("rb") as answers:
            both = answers.read()
    assert both.count(b"HTTP/1.1 200 OK") == 2
    assert both.endswith(b"\n\ndata: [DONE]\n\n")


def test_slow_clients(serve, model):
    served = serve(model, "--client-timeout", 0.3)
    assert (
        status_of(served, b"POST /v1") == status_of(served, head("Content-Length: 9") + b"{") == 408
    )
    with served.connect() as silent:
        assert silent.recv(1) == b""
    with served.connect() as deaf:
        deaf.sendall(posted(FOREVER | {"stream": True, "logprobs": 20, "n": 8}))
        eventually(lambda: served.metric("generated_tokens_total") > 0)
        eventually(lambda: served.metric("sequences_running") == 0)
    assert served.metric("generated_tokens_total") < 8 * 100_000


def test_a_client_that_keeps_reading_gets_a_long_reply(serve, model):
    served = serve(model, "--client-timeout", 1)
    scored = {"prompt": [5] * 1000, "n": 24, "echo": True, "logprobs": 20, "max_tokens": 0}
    with served.connect() as connection:
        # Or the system would take the whole reply at once.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        connection.sendall(posted(ASK | scored))
        response = response_to(connection)
        body = b""
        for _ in range(50):
            body += response.read(1 << 16)
            time.sleep(0.05)
        assert len(json.loads(body + response.read())["choices"]) == 24


def test_a_response_lists_only_so_many_tokens(serve, model):
    served = serve(model)
    echoed = ASK | {"prompt": [5] * 1000, "echo": True, "n": 128, "logprobs": 20}
    for body, param in (
        (echoed, "logprobs"),
        (echoed | {"stream": True}, "logprobs"),
        (echoed | {"prompt": [[5] * 1000] * 128, "n": 1}, "logprobs"),
        (echoed | {"prompt": [5] * 20_000, "logprobs": None}, "echo"),
        (FOREVER | {"logprobs": 20}, "logprobs"),
    ):
        error = served.refusal(TEXT, body)
        assert (error["param"], "limit of 2000000" in error["message"]) == (param, True)
    assert served.metric("prompt_tokens_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(serve, model, stream):
    served = serve(model, "--max-num-seqs", 2, "--max-queue", 1)
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(served.connect()).sendall(posted(FOREVER | {"stream": stream}))
        eventually(
            lambda: (
                (served.metric("sequences_running"), served.metric("sequences_waiting")) == (2, 1)
            )
        )
        assert served.metric("cache_pages_held") >= 2
        assert "queue is full" in served.refusal(TEXT, ASK, 503)["message"]
    eventually(lambda: served.metric("sequences_running") + served.metric("sequences_waiting") == 0)
    assert served.metric("cache_pages_held") == 0
    assert served.metric("generated_tokens_total") < 100_000
    eventually(lambda: served.request(TEXT, ASK | {"n": 3})[0] == 200)
    assert served.refusal(TEXT, ASK | {"n": 4})["param"] == "n"


def test_too_many_connections(serve, model):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    served = serve(model)
    with contextlib.ExitStack() as clients:
        for _ in range(1024):
            clients.enter_context(served.connect())
        assert response_to(clients.enter_context(served.connect())).status == 503
    eventually(lambda: status_of(served, posted(ASK)) == 200)


@pytest.fixture
def folder(model, tiny_adapter, tmp_path):
    return shutil.copytree(tiny_adapter(model), tmp_path / "adapters" / "a").parent


USE = {
    "/metrics": None,
    "/v1/models": None,
    "/v1/models/base": None,
    "/v1/lora_slots": None,
    TEXT: ASK,
}
ADMINISTER = {
    "/v1/load_lora_adapter": {"lora_name": "x", "lora_path": "a"},
    "/v1/unload_lora_adapter": {"lora_name": "x"},
}


@pytest.mark.parametrize("admin_key", [None, "admin"])
def test_keys(serve, model, folder, admin_key):
    keys = {"GRAFT_API_KEY": "user"} | ({"GRAFT_ADMIN_KEY": admin_key} if admin_key else {})
    served = serve(model, "--adapter-dir", folder, env=keys)

    def statuses(routes, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return {served.request(route, body, headers)[0] for route, body in routes.items()}

    assert statuses(dict.fromkeys(["/", "/page.js", "/page.css", "/health"]), None) == {200}
    for key in (None, "use", "user2"):
        assert statuses(USE | ADMINISTER | {"/v1/chat/completions": {}, "/else": None}, key) == {
            401
        }
    assert statuses(USE, "user") == {200}
    assert statuses(ADMINISTER, "user") == {401 if admin_key else 200}
    assert statuses(USE | ADMINISTER, admin_key or "user") == {200}
    with pytest.raises(openai.AuthenticationError):
        served.client.models.list()


def test_other_sites_pages_are_refused(serve, model, folder):
    served = serve(model, "--adapter-dir", folder)
    renamed = f"site.example:{served.port}"
    for headers in (
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{served.port + 1}"},
        {"Origin": f"http://{renamed}", "Host": renamed},
    ):
        for route, body in (ADMINISTER | {TEXT: ASK}).items():
            served.refusal(route, body, 403, headers=headers)
    assert served.slots() == []
    for route, body in ADMINISTER.items():
        assert served.request(route, body, {"Origin": served.url})[0] == 200


def test_without_a_key_only_own_host_names_are_answered(serve, store, graft, model, folder):
    allowed = ("--allowed-host", "Proxy.example", "--allowed-host", "graft")
    fabric = {"/fabric/hello": {"protocol": 2}, "/fabric/list": {"protocol": 2}}
    routes = USE | ADMINISTER | fabric | dict.fromkeys(["/", "/page.js", "/health", "/else"])
    served = serve(model, "--adapter-dir", folder, *allowed)
    for listening, own in ((served, "/fabric/hello"), (store(folder, *allowed), "/fabric/list")):
        for host in ("site.example", "localhost.example:80", "127.0.0.1.example", "a.graft"):
            for route, body in routes.items():
                error = listening.refusal(route, body, 403, headers={"Host": host})
                assert f"--allowed-host {host.partition(':')[0]}" in error["message"]
        for host in ("LOCALHOST:1", "192.0.2.1:80", "[::1]:80", "proxy.example.:443", "graft"):
            assert listening.request(own, fabric[own], {"Host": host})[0] == 200
    page = {"Host": "proxy.example", "Origin": "https://proxy.example"}
    assert served.request(TEXT, ASK, page)[0] == 200
    wrong = graft("store", folder, "--allowed-host", "http://graft:80", status=2, timeout=60)
    assert "without a scheme" in wrong.stderr


def test_with_a_key_any_host_name_is_answered(serve, store, model, folder):
    host = {"Host": "site.example"}
    keyed = host | {"Authorization": "Bearer key"}
    served = serve(model, env={"GRAFT_API_KEY": "key"})
    assert served.request("/health", headers=host)[0] == served.request(TEXT, ASK, keyed)[0] == 200
    admin = {"GRAFT_ADMIN_KEY": "key"}
    assert store(folder, env=admin).request("/health", headers=host)[0] == 200
    half_open = serve(model, env=admin)
    half_open.refusal("/v1/models", status=403, headers=host)
    assert half_open.request("/fabric/hello", {"protocol": 2}, keyed)[0] == 200


def test_addresses(serve, graft, model):
    def refusal(*flags):
        return graft("serve", model, *flags, status=2, env={"GRAFT_API_KEY": ""}, timeout=60).stderr

    assert "--no-auth" in refusal("--host", "0.0.0.0", "--port", 0)
    assert "in use" in refusal("--port", serve(model).port)


def is_refused(served):
    try:
        served.connect().close()
    except ConnectionError:
        return True
    return False


def test_sigterm_finishes_the_requests_under_way(serve, model):
    served = serve(model, "--max-num-seqs", 1)
    with ThreadPoolExecutor() as threads, served.connect() as idle:
        with served.complete("base", [1], stream=True, **ENDLESS) as stream:
            next(stream)
            queued = threads.submit(served.request, TEXT, ASK)
            eventually(lambda: served.metric("sequences_waiting") == 1)
            served.process.send_signal(signal.SIGTERM)
            eventually(lambda: is_refused(served))
            assert idle.recv(1) == b""
            assert served.process.poll() is None
        assert queued.result()[1]["usage"]["completion_tokens"] == 2
    assert served.process.wait(60) == 130
