"""Compile with numba, and keep the result wherever a folder is writable."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba


def _private_temporary_folder() -> str:
    folder = Path(tempfile.gettempdir()) / f"ckptfix-kernels-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    # The cache holds code, so one that another user could have written is not used.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return str(folder)


def _enable_cache(dispatcher: Any) -> None:
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # Neither the install folder nor the home folder is writable.
        configured = numba.config.CACHE_DIR
        with suppress(RuntimeError, OSError):
            numba.config.CACHE_DIR = _private_temporary_folder()
            dispatcher.enable_caching()
        numba.config.CACHE_DIR = configured


def kernel(function: Callable[..., Any]) -> Any:
    """A loop that Python calls: cached on disk, and free of the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    _enable_cache(dispatcher)
    return dispatcher


def part(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)
