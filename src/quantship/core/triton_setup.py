"""Checks for the C compiler and the Python headers with which Triton builds its launchers, at a GPU's first kernel."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

from quantship.core.errors import InputError
from quantship.core.machine import Machine, SetupCheck
from quantship.core.process import tool_environment


def find_c_compiler() -> str | None:
    """Search as Triton does: it takes CC as one word, and never tries `cc`."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def python_headers() -> str:
    """Return the folder that Triton searches. The toolchains' environments are made from this Python, and share it."""
    scheme = sysconfig.get_default_scheme()
    return sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"]


def find_triton_obstacle() -> InputError | None:
    if not (compiler := find_c_compiler()):
        missing = f"CC is `{os.environ['CC']}`, which is not a program" if "CC" in os.environ else "none was found"
        return InputError(
            f"Triton needs a C compiler to run GPU kernels, but {missing}.",
            "Install gcc (Debian: apt install build-essential), or set CC to a compiler's path.",
        )
    # Ask the compiler, because CPATH may supply the headers, and Python.h needs pyconfig.h and libc's headers too.
    command = [compiler, "-E", "-x", "c", f"-I{python_headers()}", "-"]
    result = subprocess.run(
        command, input="#include <Python.h>\n", capture_output=True, text=True, env=tool_environment(), check=False
    )
    if not result.returncode:
        return None
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return InputError(
        f"{compiler} cannot include Python.h from {python_headers()}. Triton needs it to run GPU kernels.",
        f"Install the Python headers (Debian: apt install {python}-dev; Fedora: dnf install {python}-devel).",
        result.stderr.strip()[-500:],
    )


def require_triton(machine: Machine) -> None:
    if machine.gpus and (error := find_triton_obstacle()):
        raise error


def check_triton(machine: Machine) -> Iterator[SetupCheck]:
    if not machine.platform.startswith("linux"):
        return
    if not (error := find_triton_obstacle()):
        yield SetupCheck("Triton", "ok", f"{find_c_compiler()}, with Python.h in {python_headers()}")
    else:
        yield SetupCheck("Triton", "problem" if machine.gpus else "warning", f"{error.cause} {error.next_step}")
