"""python -m ckptfix.precompile: compile every kernel now, as when an image is built, so that no later run has to."""

import sys

from ckptfix.formats import kernels
from ckptfix.formats.kernels.compiler import cache_folder

if __name__ == "__main__":
    if cache_folder() is None:
        sys.exit("No folder can hold the kernels. Set CKPTFIX_CACHE_DIR to one that only you can write to.")
    try:
        for name in kernels.KERNELS:
            kernels.load(name)
    except RuntimeError as error:
        sys.exit(str(error))
    print(f"{len(kernels.KERNELS)} kernels are compiled for this CPU, in {cache_folder()}.")
