"""Compiles the code that runs for every span with mypyc, when a wheel is built. See docs/operating.md."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("sdk/stagewatch", "collector/stagewatch_collector")
COMPILED = (
    "attribution/*.py",
    "model/span.py",
    "model/summary.py",
    "storage/span_rows.py",
    "storage/summary_columns.py",
)
NOT_COMPILED = ("__init__.py", "replay.py", "waterfall.py")  # no part of ingest
# The generated C depends on the version, so it is the one that the tests have run with.
COMPILER = ["mypy==2.5.0", "setuptools>=75"]

_SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

options = ["--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
library = "stagewatch_collector._"
modules = mypycify(options + sys.argv[1:], debug_level="0", group_name=library)
setup(packages=[], ext_modules=modules, script_args=["build_ext", "--inplace"])
"""


class Compile(BuildHookInterface[Any]):
    _folder: tempfile.TemporaryDirectory[str] | None = None

    def dependencies(self) -> list[str]:
        return COMPILER if _is_wanted() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or not _is_wanted():  # a compiled module would hide edits to its source
            return
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        try:
            libraries = compile_into(folder, Path(self.root))
        except subprocess.CalledProcessError as error:
            if _choice() == "1":
                raise RuntimeError(
                    f"STAGEWATCH_COMPILE is 1, and compiling failed:\n{error.stdout}"
                ) from None
            self.app.display_warning(f"{error.stdout}\nCompiling failed, so the wheel is plain Python.")
            return
        build_data["force_include"] |= {str(folder / name): name.as_posix() for name in libraries}
        build_data |= {"infer_tag": True, "pure_python": False}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._folder:
            self._folder.cleanup()


def _choice() -> str:
    choice = os.environ.get("STAGEWATCH_COMPILE", "").strip()
    if choice not in ("", "0", "1"):
        raise ValueError(f"STAGEWATCH_COMPILE must be 0 or 1, and is {choice!r}")
    return choice


def _is_wanted() -> bool:
    if choice := _choice():
        return choice == "1"
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "").split()
    return sys.implementation.name == "cpython" and bool(compiler and shutil.which(compiler[0]))


def compile_into(folder: Path, root: Path) -> list[Path]:
    """Return the libraries' paths below `folder`."""
    for package in PACKAGES:
        shutil.copytree(root / package, folder / Path(package).name)
    collector = folder / "stagewatch_collector"
    sources = sorted(
        source
        for pattern in COMPILED
        for source in collector.glob(pattern)
        if source.name not in NOT_COMPILED
    )
    for source in sources:
        source.write_text(_with_constructors(source.read_text("utf-8")), "utf-8")
    subprocess.run(
        [sys.executable, "-c", _SETUP, *(source.relative_to(folder) for source in sources)],
        cwd=folder,
        check=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return [library.relative_to(folder) for library in collector.rglob("*.so")]


def _with_constructors(source: str) -> str:
    """mypyc leaves a dataclass's `__init__` to the interpreter, so it is spelt out.

    It takes the blank line after the class, which keeps the line numbers of tracebacks true.
    """
    lines = [*source.splitlines(), ""]
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and "@dataclass(" in lines[node.lineno - 2]:
            assert node.end_lineno and not lines[node.end_lineno]
            lines[node.lineno - 2] = lines[node.lineno - 2].replace("(", "(init=False, ", 1)
            lines[node.end_lineno] = _constructor(node)
    return "\n".join(lines) + "\n"


def _constructor(dataclass: ast.ClassDef) -> str:
    parameters, steps = ["self"], []
    for field in dataclass.body:
        if not isinstance(field, ast.AnnAssign):
            continue
        name = value = ast.unparse(field.target)
        parameter = f"{name}: {ast.unparse(field.annotation)}"
        match field.value:
            case ast.Call(ast.Name("field"), [], [ast.keyword("default_factory", factory)]):
                parameter += " | None = None"
                value = f"{ast.unparse(factory)}() if {name} is None else {name}"
            case ast.expr() as default:
                parameter += f" = {ast.unparse(default)}"
        parameters.append(parameter)
        steps.append(f"self.{name} = {value}")
    return f"    def __init__({', '.join(parameters)}) -> None: {'; '.join(steps)}"
