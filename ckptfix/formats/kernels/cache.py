"""Get a kernel's machine code: from the cache without numba, or else compiled, checked on a known case and cached."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import Path

import xxhash

from ckptfix.formats.kernels.folders import read_cached, write_cached
from ckptfix.formats.kernels.machine import Machine, link, this_machine

# The child finds ckptfix where this process did, and not in whatever folder it was started from.
_CHECK = "import sys; sys.path[:] = sys.argv[1:]; from ckptfix.formats.known_cases import main; main()"
_CHECK_SECONDS = 300


@cache
def _fingerprint(machine: Machine) -> str:
    """Machine code is good for these sources on this kind of CPU alone, and a cache may be shared by several."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return xxhash.xxh3_64_hexdigest(sources + machine.describe().encode())


def _file(name: str, machine: Machine) -> str:
    return f"{name}-{_fingerprint(machine)}.kernel"


def cached(names: Iterable[str], machine: Machine) -> dict[str, bytes]:
    """Return the machine code of those kernels that the cache has."""
    return {name: code for name in names if (code := read_cached(_file(name, machine)))}


def _check(codes: dict[str, bytes]) -> None:
    """Run the last kernel on its known case, in a process of its own, since a wrong one may crash."""
    given = json.dumps({name: code.hex() for name, code in codes.items()}).encode()
    command = [sys.executable, "-c", _CHECK, *map(str, sys.path)]
    done = subprocess.run(command, input=given, capture_output=True, timeout=_CHECK_SECONDS, check=False)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"its known case ended with status {done.returncode}. {last_words}")


def build(names: Sequence[str], others: Sequence[Machine] = ()) -> dict[str, bytes]:
    """Return the kernels' code for this machine. What is not cached for it and the `others` is compiled and cached."""
    here = this_machine()
    codes = {machine: cached(names, machine) for machine in (here, *others)}
    if missing := [name for name in names if any(name not in found for found in codes.values())]:
        from ckptfix.formats.kernels.compiler import assemble, translate

        for name, assembly in zip(missing, map(translate, missing), strict=True):
            for machine, found in codes.items():
                found[name] = assemble(assembly, machine)
        _check({name: codes[here][name] for name in names})
        for name, machine in product(missing, codes):
            write_cached(_file(name, machine), codes[machine][name])
    return codes[here]


@cache
def _note_plain(reason: str) -> None:
    logging.getLogger("ckptfix").warning("ckptfix uses its plain definitions, which are slower: %s", reason)


def load(names: Sequence[str], may_compile: bool = True) -> dict[str, int]:
    """Return each kernel's address, or none at all. If one cannot be built, say why."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        _note_plain("NUMBA_DISABLE_JIT is set.")
        return {}
    try:
        codes = build(names) if may_compile else cached(names, this_machine())
        return {name: link(code) for name, code in codes.items()} if len(codes) == len(names) else {}
    except Exception as error:
        _note_plain(f"a kernel failed to build ({type(error).__name__}: {' '.join(str(error).split())[:200]})")
        return {}
