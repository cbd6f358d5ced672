"""Get a kernel's machine code: from the cache without numba, or else compiled, checked on a known case and cached."""

import json
import logging
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import xxhash

from ckptfix.formats.kernels.folders import read_cached, write_cached
from ckptfix.formats.kernels.machine import describe_machine, link

# The child finds ckptfix where this process did, and not in whatever folder it was started from.
_CHECK = "import sys; sys.path[:] = sys.argv[1:]; from ckptfix.formats.known_cases import main; main()"
_CHECK_SECONDS = 300


@cache
def _fingerprint() -> str:
    """Machine code is good for these sources on this kind of CPU alone, and a cache may be shared by several."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return xxhash.xxh3_64_hexdigest(sources + describe_machine().encode())


def _file(name: str) -> str:
    return f"{name}-{_fingerprint()}.kernel"


def _check(codes: dict[str, bytes]) -> None:
    """Run the last kernel on its known case, in a process of its own, since a wrong one may crash."""
    given = json.dumps({name: code.hex() for name, code in codes.items()}).encode()
    command = [sys.executable, "-c", _CHECK, *map(str, sys.path)]
    done = subprocess.run(command, input=given, capture_output=True, timeout=_CHECK_SECONDS, check=False)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"its known case ended with status {done.returncode}. {last_words}")


def _machine_code(names: tuple[str, ...]) -> dict[str, bytes]:
    cached = {name: code for name in names if (code := read_cached(_file(name)))}
    if len(cached) == len(names):
        return cached
    from ckptfix.formats.kernels.compiler import compile_kernel

    codes = {name: cached.get(name) or compile_kernel(name) for name in names}
    _check(codes)
    for name in codes.keys() - cached.keys():
        write_cached(_file(name), codes[name])
    return codes


@cache
def _note_plain(reason: str) -> None:
    logging.getLogger("ckptfix").warning("ckptfix uses its plain definitions, which are slower: %s", reason)


def load(names: tuple[str, ...]) -> dict[str, int]:
    """Return each kernel's address. If one cannot be had, say why and return none."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        _note_plain("NUMBA_DISABLE_JIT is set.")
        return {}
    try:
        return {name: link(code) for name, code in _machine_code(names).items()}
    except Exception as error:
        _note_plain(f"a kernel failed to build ({type(error).__name__}: {' '.join(str(error).split())[:200]})")
        return {}
