"""This CPU as LLVM sees it, and the loading of machine code for it."""

from typing import Any

import llvmlite
from llvmlite import binding as llvm

ENTRY = "ckptfix_kernel"
_engines: list[Any] = []
"""They own the memory of the loaded code."""


def _features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every platform.
        return ""


def describe_machine() -> str:
    """Name all that machine code depends on, besides its source."""
    return f"{llvmlite.__version__} {llvm.get_process_triple()} {llvm.get_host_cpu_name()} {_features()}"


def target_machine() -> Any:
    """Return LLVM's description of this CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), _features(), opt=3, jit=True)


def link(code: bytes) -> int:
    """Load a kernel's object file, and return the address of its entry."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(ENTRY))
