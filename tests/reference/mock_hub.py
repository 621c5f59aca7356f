"""A hub with one model or dataset on the loopback address, with faults to order."""

import hashlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "org/tiny"
PAGE_SIZE = 5


@dataclass
class Request:
    method: str
    # A file's name, or "revision" or "tree" for those routes.
    name: str
    range: str | None
    authorization: str | None


def describe(name, content):
    git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash}
    if name.endswith((".safetensors", ".bin", ".gguf", ".parquet")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["oid"] = "0" * 40
        entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 130}
    return entry


class MockHub(ThreadingHTTPServer):
    def __init__(self, files, tls=None, is_dataset=False):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.api = f"/api/{'datasets' if is_dataset else 'models'}/{REPOSITORY}"
        self.page = f"/datasets/{REPOSITORY}" if is_dataset else f"/{REPOSITORY}"
        self.branch = "refs%2Fconvert%2Fparquet" if is_dataset else "main"
        self.files = dict(files)
        self.commit = "a" * 40
        # What to do to the next requests for each name: see Handler.answer.
        self.faults = defaultdict(list)
        # Fields of the listing that are to be wrong, by file.
        self.listed = defaultdict(dict)
        # Tokens that get a 401 everywhere, and the most that one answer may hold.
        self.expired = set()
        self.max_answer_bytes = None
        self.requests = []
        self.stalled = threading.Event()
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def downloads(self):
        return [r.name for r in self.requests if r.method == "GET" and r.name in self.files]

    def ranges(self, name):
        return [r.range for r in self.requests if r.name == name]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        path = unquote(url.path)
        name = path.removeprefix(f"{hub.page}/resolve/").partition("/")[2]
        if path.startswith(f"{hub.api}/tree/"):
            page = int(parse_qs(url.query).get("cursor", [0])[0])
            entries = [describe(*file) | hub.listed[file[0]] for file in hub.files.items()]
            entries.insert(0, {"type": "directory", "path": "onnx", "oid": "0" * 40, "size": 0})
            more = len(entries) > page + PAGE_SIZE
            link = {"Link": f'<{hub.url}{path}?cursor={page + PAGE_SIZE}>; rel="next"'}
            body = json.dumps(entries[page : page + PAGE_SIZE]).encode()
            self.answer("tree", body, link if more else {})
        elif url.path.removesuffix(f"/revision/{hub.branch}") == hub.api:
            self.answer("revision", json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode(), {})
        elif name in hub.files:
            entry = describe(name, hub.files[name])
            headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Repo-Commit": hub.commit}
            self.answer(name, hub.files[name], headers)
        else:
            self.send(404, b"not found", {})

    do_HEAD = do_GET

    def answer(self, name, body, headers):
        hub = self.server
        wanted = self.headers["Range"]
        hub.requests.append(Request(self.command, name, wanted, self.headers["Authorization"]))
        if (self.headers["Authorization"] or "").removeprefix("Bearer ") in hub.expired:
            return self.send(401, b"", {"X-Error-Message": "User Access Token is expired"})
        fault = hub.faults[name].pop(0) if hub.faults[name] else ""
        if isinstance(fault, int):
            return self.send(fault, b"a page that is not the file", {})
        if isinstance(fault, tuple):
            return self.send(fault[0], b"", fault[1])
        if fault.startswith("http"):
            return self.send(302, b"moved", {"Location": fault + self.path})
        if fault == "silent":
            return hub.release.wait()
        if fault == "corrupt":
            body = body[::-1]
        if fault == "too long":
            body += b"more"
        status = 200
        if wanted and "ignore range" not in fault:
            first, last = wanted.removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            status, body = 206, body[first : last + 1]
        if hub.max_answer_bytes and len(body) > hub.max_answer_bytes:
            return self.send(400, b"<h1>400</h1>", {})
        return self.send(status, body, headers, fault)

    def send(self, status, body, headers, fault=""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        half = len(body) // 2
        self.wfile.write(body[:half])
        if fault == "stall":
            self.server.stalled.set()
            self.server.release.wait()
        if "drop" not in fault:
            self.wfile.write(body[half:])
