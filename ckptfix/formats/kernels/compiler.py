"""Compile a kernel with numba, and tell numba where to cache it."""

import inspect
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import InTreeCacheLocator

_HERE = Path(__file__).parent
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


def part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)


@cache
def _source_hash() -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py"))))


def _is_trusted(folder: Path) -> bool:
    """The cache holds code, so no other user may be able to write to it."""
    owners = (os.geteuid(), 0, _HERE.stat().st_uid)
    statuses = map(Path.stat, [folder, *folder.iterdir()])
    return all(status.st_uid in owners and not status.st_mode & _WRITABLE_BY_OTHERS for status in statuses)


def _places() -> Iterator[Path]:
    name = f"ckptfix-kernels-{_source_hash()}"
    if chosen := os.environ.get("CKPTFIX_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, name)
    yield _HERE / "__pycache__" / name
    with suppress(RuntimeError, OSError):  # A container's user may have no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ckptfix", name)
    with suppress(OSError):
        yield Path(tempfile.gettempdir(), f"{name}-{os.geteuid()}")


def _is_usable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and _is_trusted(folder)
    return False


@cache
def cache_folder() -> Path | None:
    """Return the folder for compiled kernels. numba must write there, so a new one gets a copy of any precompiled."""
    folder = next(filter(_is_usable, _places()), None)
    for other in _places():
        with suppress(OSError):
            if folder and not any(folder.iterdir()) and _is_trusted(other):
                for file in other.iterdir():
                    shutil.copy(file, folder)
    return folder


class CacheLocator(InTreeCacheLocator):  # type: ignore[misc]
    """numba would go by the time of one source file, which an image's layers do not keep."""

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return _source_hash()


def _compile(source: Callable[..., None], is_cached: bool) -> Any:
    signature = numba.void(*[numba.int64] * len(inspect.signature(source).parameters))
    # The setting holds for the whole process, whose other users of numba must not see it.
    locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    try:
        return numba.cfunc(signature, error_model="numpy", cache=is_cached)(source)
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = locators


def compile_kernel(name: str) -> Any:
    """Return the kernel `module.function` as a C function of 64-bit integers."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set.")
    module, function = name.split(".")
    source = getattr(import_module(f"{__package__}.{module}"), function)
    if (folder := cache_folder()) is None:
        return _compile(source, is_cached=False)
    try:
        kernel = _compile(source, is_cached=True)
    except Exception:  # A damaged file, or a full disk. The next run writes the files anew.
        for file in folder.glob(f"{name}-*"):
            file.unlink(missing_ok=True)
        return _compile(source, is_cached=False)
    for file in folder.glob(f"{name}-*"):
        with suppress(OSError):  # numba follows the umask.
            file.chmod(0o644)
    return kernel
