"""Stands in for `vllm serve`: it notes how it was started, and answers as a recorded server did.

PRETEND_NOTES is the file for its notes. PRETEND_AS is a recording's name, `silent`, `stubborn`, or an exit status.
With PRETEND_WORKER it starts a worker that leaves its session, and with PRETEND_NO_MIDDLEWARE it runs none.
PRETEND_STATUS is its answer to every completion.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from loopback import recording, replaying


def held_by(middleware, request):
    """The status and body with which the ASGI class answers by itself, if it does."""
    sent = []

    async def send(message):
        sent.append(message)

    async def routes(scope, receive, send):
        pass

    module, _, name = middleware.rpartition(".")
    headers = [(key.lower().encode(), value.encode()) for key, value in request.headers.items()]
    scope = {"type": "http", "path": request.path, "headers": headers}
    asyncio.run(getattr(import_module(module), name)(routes)(scope, None, send))
    return sent and (sent[0]["status"], sent[1]["body"].decode())


def main():
    role, flags = os.environ["PRETEND_AS"], dict(pairwise(sys.argv))
    notes = {"pid": os.getpid(), "arguments": sys.argv[1:], "env": dict(os.environ)}
    signal.signal(signal.SIGTERM, signal.SIG_IGN if role == "stubborn" else lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
    if "PRETEND_WORKER" in os.environ:
        notes["worker"] = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True).pid
    print("the engine's log", flush=True)
    written = Path(os.environ["PRETEND_NOTES"] + ".part")
    written.write_text(json.dumps(notes))
    written.rename(os.environ["PRETEND_NOTES"])
    if role.isdigit():
        sys.exit(int(role))
    if role in ("silent", "stubborn"):
        while True:
            signal.pause()

    middleware = flags.get("--middleware") if "PRETEND_NO_MIDDLEWARE" not in os.environ else None

    def refuse_other_keys(request):
        if middleware and (held := held_by(middleware, request)):
            return request.answer(*held)
        if "PRETEND_STATUS" in os.environ and request.body:
            return request.answer(int(os.environ["PRETEND_STATUS"]), "{}")
        key = flags.get("--api-key") or os.environ.get("VLLM_API_KEY")
        return key and request.headers["Authorization"] != f"Bearer {key}" and request.answer(401, "{}")

    with replaying(recording(role), refuse_other_keys, int(flags["--port"])):
        signal.pause()


main()
