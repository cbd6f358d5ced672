"""Stands in for `vllm serve`: it notes how it was started, and answers as a recorded server did.

PRETEND_NOTES is the file for its notes. PRETEND_AS is a recording's name, `silent`, `stubborn`, or an exit status.
"""

import json
import os
import signal
import sys
from itertools import pairwise
from pathlib import Path

from loopback import recording, replaying


def main():
    role, flags = os.environ["PRETEND_AS"], dict(pairwise(sys.argv))
    notes = {"pid": os.getpid(), "arguments": sys.argv[1:], "env": dict(os.environ)}
    signal.signal(signal.SIGTERM, signal.SIG_IGN if role == "stubborn" else lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
    print("the engine's log", flush=True)
    written = Path(os.environ["PRETEND_NOTES"] + ".part")
    written.write_text(json.dumps(notes))
    written.rename(os.environ["PRETEND_NOTES"])
    if role.isdigit():
        sys.exit(int(role))
    if role in ("silent", "stubborn"):
        while True:
            signal.pause()

    def refuse_other_keys(request):
        key = flags.get("--api-key")
        return key and request.headers["Authorization"] != f"Bearer {key}" and request.answer(401, "{}")

    with replaying(recording(role), refuse_other_keys, int(flags["--port"])):
        signal.pause()


main()
