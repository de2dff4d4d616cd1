"""Where compiled kernels are kept between runs, and when they are out of date."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import platformdirs
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from renderers import lanes


@cache
def folder() -> Path:
    """``UNRENDER_CACHE`` or the user's cache; if that is read-only, one that ends with the run."""
    chosen = Path(os.environ.get("UNRENDER_CACHE") or platformdirs.user_cache_dir("unrender"))
    try:
        chosen.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=chosen).close()
    except OSError:
        return Path(_temporary().name)
    return chosen


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="unrender-")


@cache
def fingerprint(*files: str | Path) -> str:
    """A hash of these source files, and of the lanes that every kernel uses."""
    parts = [Path(file).read_bytes() for file in sorted(map(str, (*files, lanes.__file__)))]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def module(source: str, version: str, **names: Any) -> dict[str, Any]:
    """Run ``source`` from a file that is named by its hash, so that numba can cache its functions.

    numba watches only a function's own file, so ``version`` must change with whatever it calls.
    The code that runs is ``source`` itself, and never what the file holds.
    """
    name = "kernel_" + hashlib.sha256(f"{source}{version}".encode()).hexdigest()[:24]
    if name not in sys.modules:
        file = folder() / f"{name}.py"
        if not file.exists():
            with tempfile.NamedTemporaryFile("w", dir=folder(), delete=False) as draft:
                draft.write(source)
            os.utime(draft.name, (0, 0))  # two processes may write it, and numba reads its time
            Path(draft.name).replace(file)
        made = type(sys)(name)
        vars(made).update(names, __file__=str(file))
        exec(compile(source, file, "exec"), vars(made))
        sys.modules[name] = made
    return vars(sys.modules[name])


def jit(**options: Any) -> Callable[[Any], Any]:
    """``numba.njit`` for a function that calls only its own file's, cached in :func:`folder`."""

    def decorate(function: Any) -> Any:
        chosen, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder())
        try:
            return numba.njit(cache=True, **options)(function)
        finally:
            numba.config.CACHE_DIR = chosen

    return decorate


class _Unbuilt(JITCodeLibrary):
    """Holds a function for its callers to link, and makes no machine code of its own.

    numba would optimise and assemble each function again in every one of its callers, and in
    theirs, which takes three times as long as all the rest.
    """

    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()
        kept = [v for v in self._final_module.global_variables if "NumbaEnv" in v.name]
        self._final_module = llvmlite.binding.parse_assembly("\n".join(map(str, kept)))


class _Part(Compiler):
    def define_pipelines(self) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _Unbuilt(codegen, self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


def part(**options: Any) -> Callable[[Any], Any]:
    """Decorates a function that allocates nothing, and that only an entry point calls, directly or
    not. It stays a plain function to Python."""
    return register_jitable(pipeline_class=_Part, error_model="numpy", _nrt=False, **options)


def entry_point(function: Any, version: str, **options: Any) -> Callable[..., Any]:
    """A jitable function, compiled on its first call and cached, to be called from Python."""
    arguments = ", ".join(function.__code__.co_varnames[: function.__code__.co_argcount])
    source = f"def {function.__name__}({arguments}):\n    return inner({arguments})\n"

    @cache
    def compiled() -> Any:
        outer = module(source, version, inner=function)[function.__name__]
        return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(outer)

    return lambda *values: compiled()(*values)
