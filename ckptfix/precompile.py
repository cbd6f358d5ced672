"""python -m ckptfix.precompile: compile every kernel now, as when an image is built, so that no later run has to."""

import sys

from ckptfix.formats import kernels
from ckptfix.formats.kernels.compiler import cache_folder

if __name__ == "__main__":
    try:
        for name in kernels.KERNELS:
            kernels.load(name)
    except RuntimeError as error:
        sys.exit(str(error))
    print(f"{len(kernels.KERNELS)} kernels are compiled for this CPU, in {cache_folder()}.")
