"""Keep each kernel's machine code in the first folder that is writable, and load it without numba."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import xxhash
from llvmlite import binding as llvm

ENTRY = "ckptfix_kernel"
_HERE = Path(__file__).parent
_DIGEST_BYTES = 16


def _features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every platform.
        return ""


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), _features(), opt=3, jit=True)


@cache
def _fingerprint() -> str:
    """Machine code is good for these sources on this kind of CPU alone, and a cache may be shared by several."""
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py")))
    machine = f"{llvmlite.__version__} {llvm.get_process_triple()} {llvm.get_host_cpu_name()} {_features()}"
    return xxhash.xxh3_64_hexdigest(sources + machine.encode())


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("CKPTFIX_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield _HERE / "__pycache__"
    with suppress(RuntimeError):  # A container's user may have no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptfix"
    with suppress(OSError):
        private = Path(tempfile.gettempdir()) / f"ckptfix-kernels-{os.getuid()}"
        private.mkdir(mode=0o700, exist_ok=True)
        # The cache holds code, so a folder that another user could have written to is not used.
        if (status := private.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            yield private


def _read(file: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / file).read_bytes()
            if stored[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(stored[_DIGEST_BYTES:]):
                return stored[_DIGEST_BYTES:]
    return None


def _write(file: str, code: bytes) -> None:
    for folder in _folders():
        temporary = folder / f"{file}.{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(xxhash.xxh3_128_digest(code) + code)
            temporary.replace(folder / file)
            return
        except OSError:
            with suppress(OSError):
                temporary.unlink()


def load(name: str) -> tuple[int, Any]:
    """Return the kernel's address, and the object that must outlive every call to it."""
    file = f"{name}-{_fingerprint()}.kernel"
    if (code := _read(file)) is None:
        from ckptfix.formats.kernels.compiler import compile_kernel

        code = compile_kernel(name, _target_machine(), ENTRY)
        _write(file, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine
