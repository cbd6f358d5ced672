"""Compile a kernel with numba, and tell numba where to cache it."""

import inspect
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import InTreeCacheLocator

_HERE = Path(__file__).parent


def part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)


@cache
def _source_hash() -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py"))))


def _is_trusted(folder: Path) -> bool:
    """The cache holds code, so no other user may be able to write to it."""
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0, _HERE.stat().st_uid) and not status.st_mode & (
        stat.S_IWGRP | stat.S_IWOTH
    )


@cache
def cache_folder() -> Path:
    """Return the folder for compiled kernels. numba needs to write there, so one that is read-only is copied."""
    name = f"ckptfix-kernels-{_source_hash()}"
    chosen = os.environ.get("CKPTFIX_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR")
    precompiled = Path(chosen or _HERE / "__pycache__", name)
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptfix", name)
    for place in (precompiled, home, Path(tempfile.gettempdir(), name)):
        with suppress(OSError, RuntimeError):  # A container's user may have no home.
            folder = place.expanduser()
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and _is_trusted(folder):
                break
    else:
        raise RuntimeError("No folder can hold the kernels. Set CKPTFIX_CACHE_DIR to one that only you can write to.")
    with suppress(OSError):
        if _is_trusted(precompiled) and not any(folder.iterdir()):
            for file in precompiled.iterdir():
                shutil.copyfile(file, folder / file.name)
    return folder


class CacheLocator(InTreeCacheLocator):  # type: ignore[misc]
    """numba would go by the time of one source file, which an image's layers do not keep."""

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return _source_hash()


def compile_kernel(name: str) -> Any:
    """Return the kernel `module.function` as a C function of 64-bit integers."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set.")
    module, function = name.split(".")
    source = getattr(import_module(f"{__package__}.{module}"), function)
    signature = numba.void(*[numba.int64] * len(inspect.signature(source).parameters))
    folder = cache_folder()
    # The setting holds for the whole process, whose other users of numba must not see it.
    locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(source)
    except Exception as error:
        raise RuntimeError(f"{name} did not load from {folder}; delete that folder. {error!r:.200}") from error
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = locators
