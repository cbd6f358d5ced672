"""The kinds of CPU that kernels are compiled for, and the loading of machine code."""

from functools import cache
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

ENTRY = "ckptfix_kernel"
_engines: list[Any] = []
"""They own the memory of the loaded code."""


class Machine(NamedTuple):
    """A CPU and its instructions, by LLVM's names."""

    cpu: str
    features: str

    def describe(self) -> str:
        """Name all that machine code depends on, besides its source."""
        return f"{llvmlite.__version__} {llvm.get_process_triple()} {self.cpu} {self.features}"

    def target(self) -> Any:
        """Return LLVM's code generator for it."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self.cpu, self.features, opt=3, jit=True)


# Code for one of these runs on every CPU that has its instructions, so an image needs no more than both.
AVX2 = Machine("x86-64", "+avx2,+fma")
AVX512 = Machine("x86-64", "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl")


def _host() -> Machine:
    try:
        return Machine(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list the features on every platform.
        return Machine(llvm.get_host_cpu_name(), "")


@cache
def this_machine() -> Machine:
    """Return the widest common kind whose code runs here, or else this very CPU."""
    host = _host()
    present = set(host.features.split(","))
    return next((kind for kind in (AVX512, AVX2) if present.issuperset(kind.features.split(","))), host)


def link(code: bytes) -> int:
    """Load a kernel's object file, and return the address of its entry."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_machine().target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(ENTRY))
