"""python -m ckptfix.precompile: compile every kernel now, as when an image is built, so that no later run has to."""

import os
import platform
import sys

from ckptfix.formats import kernels
from ckptfix.formats.kernels import cache
from ckptfix.formats.kernels.machine import AVX2, AVX512, this_machine
from ckptfix.formats.known_cases import CASES


def main() -> None:
    """Fill the kernel cache for this machine and, on x86-64, for every host with AVX2."""
    machines = [AVX2, AVX512] if platform.machine() == "x86_64" else [this_machine()]
    # numba fits its loops to the CPU that it is told of, and the machine that builds an image may be an old one.
    os.environ.update(NUMBA_CPU_NAME=machines[0].cpu, NUMBA_CPU_FEATURES=machines[0].features)
    for name in CASES:
        cache.build(kernels.needed_for(name), machines)
    if any(len(cache.cached(CASES, machine)) < len(CASES) for machine in machines):
        sys.exit("No folder can hold the kernels. Set CKPTFIX_CACHE_DIR to one that only you can write to.")
    print(f"{len(CASES) + 1} kernels are compiled and checked.")


if __name__ == "__main__":
    main()
