"""Start a server, and ask it for tokens, as a client would."""

import json
import os
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

# It runs on an install without FlashAttention and FlashInfer too, and on another torch than vLLM was built for.
FLAGS = (
    *("--host", "127.0.0.1"),
    *("--attention-backend", "TRITON_ATTN"),
    *("--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'),
)
POLL_SECONDS = 0.05


def free_port() -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return int(free.getsockname()[1])


class Server:
    """Each line of its log has the seconds since it was started."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str], port: int, log: Path) -> None:
        self.port, self.log = port, log
        self.lines: list[tuple[float, str]] = []
        self._began = time.perf_counter()
        self.process = psutil.Popen(
            list(map(str, command)),
            env={**os.environ, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def _read(self) -> None:
        with self.log.open("w", buffering=1) as log:
            for line in self.process.stdout:
                self.lines.append((self.seconds, line))
                log.write(f"{self.seconds:7.1f} {line}")

    def is_listening(self) -> bool:
        """Raises SystemExit once it has ended."""
        if self.process.poll() is not None:
            self._reader.join(5)
            raise SystemExit(f"The server ended:\n{self.log.read_text()[-3000:]}")
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", self.port)) == 0

    def complete(self, prompts: list[list[int]], tokens: int) -> int:
        """Return how many tokens it wrote, which is none while it holds its clients back."""
        body = {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with urllib.request.urlopen(request) as reply:
                return int(json.load(reply)["usage"]["completion_tokens"])
        except urllib.error.HTTPError as error:
            if error.code != 503:
                raise
            return 0

    def wait_for_an_answer(self) -> None:
        while not (self.is_listening() and self.complete([list(range(3, 19))], 8)):
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Kill all of it, and wait until it has let go of the GPU."""
        with suppress(psutil.NoSuchProcess):
            processes = [*self.process.children(recursive=True), self.process]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, 10)
