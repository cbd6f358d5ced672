"""The command line: options in; text, JSON and an exit code out. It makes no decisions."""

import gc
import os

# A checkpoint's description, and torch, are millions of objects that all stay alive.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _import_numpy_without_blas_threads() -> None:
    """ckptfix multiplies no matrices in numpy, and BLAS would start a spinning thread for every core of the host."""
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import numpy  # noqa: F401

        del os.environ["OPENBLAS_NUM_THREADS"]


def main() -> None:
    """Run the command line."""
    gc.disable()  # Imports make no garbage, and looking for some is a tenth of the start-up.
    _import_numpy_without_blas_threads()
    from ckptfix.cli.app import run

    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    try:
        run()
    finally:
        gc.freeze()  # Or the interpreter would search everything once more on its way out.
