"""A server on 127.0.0.1 that answers as a real `vllm serve` did. tests/gpu/test_probe.py made the recordings."""

import json
import lzma
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RECORDINGS = Path(__file__).parent / "data" / "probe"


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def recording(name):
    """The exchanges in order: models, version, three prompts, generating, its tokens as a prompt, three refusals."""
    return json.loads(lzma.decompress((RECORDINGS / f"{name}.json.xz").read_bytes()))["exchanges"]


def saved_values(name, folder):
    """The file that `probe --save` wrote for the checkpoint of that recording."""
    path = folder / f"{name}.expected.json"
    path.write_bytes(lzma.decompress((RECORDINGS / f"{name}.expected.json.xz").read_bytes()))
    return path


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(data) if data else None
        self.server.requests.append(self)
        with suppress(ConnectionError):
            if not (self.server.intercept and self.server.intercept(self)):
                self._replay()

    do_POST = do_GET

    def _replay(self):
        """Only to the very request that was recorded: another would need a new recording."""
        for exchange in self.server.exchanges:
            if (exchange["path"], exchange["request"]) == (self.path, self.body):
                return self.answer(exchange["status"], exchange["reply"])
        return self.answer(418, "No such request was recorded.")

    def answer(self, status, text, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(text.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())
        return True

    def log_message(self, *arguments):
        pass


@contextmanager
def replaying(exchanges, intercept=None, port=0):
    """`intercept` sees each request first, and returns true if it has dealt with it."""
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.exchanges, server.intercept, server.requests = exchanges, intercept, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
