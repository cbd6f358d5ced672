"""The engine that is installed here: its Python, and what its own parser makes of the user's flags."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import util
from pathlib import Path

from ckptfix.storage.documents import Document

AskParser = Callable[[str, str, tuple[str, ...], tuple[str, ...]], Document | None]
_CHILD = Path(__file__).with_name("parser_child.py")
_PATIENCE = 300


def interpreters(engine: str) -> Iterator[str]:
    """That of the engine's program comes first, since it is the one that will serve."""
    with suppress(OSError, IndexError), Path(shutil.which(engine) or "").open("rb") as program:
        named = Path(os.fsdecode(program.readline(4096).removeprefix(b"#!").split()[0]))
        if named.is_absolute() and named.name.startswith("python"):
            yield str(named)
    yield sys.executable


@lru_cache(maxsize=4)  # A command reads its flags twice, and an engine takes seconds to import.
def ask_parser(engine: str, release: str, words: tuple[str, ...], filed: tuple[str, ...]) -> Document | None:
    """Return the answer of `parser_child.py`. None where no engine whose version starts so is here, or none imports.

    `filed` has, as flags, the settings in the config file that the words name, so that an edit is read anew.
    """
    request = json.dumps({"engine": engine, "release": release, "words": words}).encode()
    for python in dict.fromkeys(interpreters(engine)):
        if python == sys.executable and util.find_spec(engine) is None:
            continue
        with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
            done = subprocess.run([python, _CHILD], input=request, capture_output=True, check=True, timeout=_PATIENCE)
            return dict(json.loads(done.stdout.splitlines()[-1]))
    return None
