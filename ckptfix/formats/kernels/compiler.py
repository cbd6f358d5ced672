"""Turn a kernel's Python source into machine code that needs neither numba nor the interpreter."""

import inspect
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numba
from llvmlite import binding as llvm

from ckptfix.formats.kernels.machine import ENTRY, Machine

# What the C library has; LLVM may call these for a loop that it recognizes.
_LIBRARY = re.compile(r"llvm\.|mem(set|cpy|move)$|rintf?$")
# What numba declares in order to free an array or to report an exception. Kernels own no array and raise nothing.
_NEVER_REACHED = {
    *("NRT_MemInfo_call_dtor", "NRT_Free", "numba_gil_ensure", "numba_gil_release", "numba_do_raise"),
    *("numba_unpickle", "numba_runtime_build_excinfo_struct", "Py_DecRef", "PyExc_RuntimeError"),
    *("PyErr_Clear", "PyErr_SetString", "PyErr_WriteUnraisable", "PyBytes_FromStringAndSize", "PyUnicode_FromString"),
    *("PyErr_SetNone", "PyExc_StopIteration", "PyExc_SystemError"),
}
_DECLARATION = re.compile(r"^declare (.*@\"?([\w.$]+)\"?\(.*\))[^()\n]*$", re.MULTILINE)
_DATA = re.compile(r"^(@\S+) = external global (\S+?),?( .*)?$", re.MULTILINE)


def part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)


def _without_interpreter(assembly: str) -> str:
    """Put stubs in the place of what is never reached, and refuse a kernel that needs anything else."""
    needed = {match[2] for match in _DECLARATION.finditer(assembly) if not _LIBRARY.match(match[2])}
    needed |= {match[1].strip('@"') for match in _DATA.finditer(assembly)}
    if unknown := needed - _NEVER_REACHED:
        raise RuntimeError(f"it needs {', '.join(sorted(unknown))}, which only the interpreter has")

    def define(match: re.Match[str]) -> str:
        return match[0] if _LIBRARY.match(match[2]) else f"define internal {match[1]} {{ unreachable }}"

    return _DATA.sub(r"\1 = internal global \2 zeroinitializer", _DECLARATION.sub(define, assembly))


def translate(name: str) -> str:
    """Return the kernel `module.function` in LLVM's assembly, which is the same for every kind of CPU."""
    module, function = name.split(".")
    source = getattr(import_module(f"{__package__}.{module}"), function)
    signature = numba.void(*[numba.int64] * len(inspect.signature(source).parameters))
    compiled = numba.cfunc(signature, error_model="numpy")(source)
    code = llvm.parse_assembly(_without_interpreter(compiled.inspect_llvm()))
    code.get_function(compiled.native_name).name = ENTRY
    code.verify()
    return str(code)


def assemble(assembly: str, machine: Machine) -> bytes:
    """Return an object file for this kind of CPU."""
    return bytes(machine.target().emit_object(llvm.parse_assembly(assembly)))
