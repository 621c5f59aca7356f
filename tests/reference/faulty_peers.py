"""Stand-ins that pass a real store's traffic on, and spoil it on the way."""

import contextlib
import hashlib
import json
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def content_hash(manifest):
    """As docs/fabric.md defines it."""

    def number(value):
        return struct.pack("<Q", value)

    def text(value):
        return number(len(value.encode())) + value.encode()

    parts = [text(manifest[field]) for field in ("config", "usage", "tokens")]
    parts.append(number(len(manifest["templates"])))
    parts += [text(name) + text(source) for name, source in sorted(manifest["templates"].items())]
    for tensor in manifest["tensors"]:
        parts += [text(tensor[field]) for field in ("name", "module", "kind", "type")]
        parts += map(number, [len(tensor["shape"]), *tensor["shape"]])
        parts.append(bytes.fromhex(tensor["checksum"]))
    return hashlib.sha256(b"".join(parts)).hexdigest()


class ControlProxy:
    """`edit` may change each answer to /fabric/open in place."""

    def __init__(self, store):
        self.edit = None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                try:
                    status, answer = store.request(self.path, body)
                except OSError:
                    return
                if proxy.edit and self.path == "/fabric/open" and status == 200:
                    proxy.edit(answer)
                data = json.dumps(answer).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                with contextlib.suppress(OSError):
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()


def pass_on(source, sink, place=None, change=None):
    passed = 0
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 14):
            if change and passed <= place < passed + len(data):
                data = change(bytearray(data), place - passed)
                if data is None:
                    return
            passed += len(data)
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def relay_reads(answer, place, change):
    """Has the reads of this offer, over tcp, go through a relay. `change` gets the data that holds
    byte number `place` of the store's, and that byte's index. It returns what to send, or None to
    send no more."""
    address = bytearray.fromhex(answer["offer"]["address"])
    endpoint = ("127.0.0.1", int.from_bytes(address[2:4]))
    listener = socket.create_server(("127.0.0.1", 0))
    address[2:4] = listener.getsockname()[1].to_bytes(2)
    answer["offer"]["address"] = address.hex()

    def run():
        with listener, listener.accept()[0] as reader, socket.create_connection(endpoint) as store:
            requests = threading.Thread(target=pass_on, args=(reader, store), daemon=True)
            requests.start()
            pass_on(store, reader, place, change)
            requests.join()

    threading.Thread(target=run, daemon=True).start()
