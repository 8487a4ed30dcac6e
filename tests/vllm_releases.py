"""Checking our use of vLLM against the source of its CUDA wheels, which are read and never imported.

mypy does the checking, so it covers every import, attribute, call and override whose type our annotations give. What we
pass as dicts or variables is first written out as code.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENGINE = ROOT / "verl_ext/engines/vllm"
# By the function of options.py that builds them, the class that takes the arguments.
_ARGUMENTS = {"engine_arguments": "AsyncEngineArgs", "sampling_arguments": "SamplingParams"}
_CALLS_HEADER = """
from typing import Any
from vllm import AsyncEngineArgs, SamplingParams
unknown: Any
others: dict[str, Any]
"""
_ERRORS = r"\[(abstract|arg-type|attr-defined|call-arg|import-not-found|override|typeddict-[-\w]+|union-attr)\]$"
# Other libraries are left unread, and so are these parts of vLLM: most of its code, and none that we use.
_UNREAD = (
    "benchmarks compilation entrypoints kernels lora.ops model_executor.kernels model_executor.layers.fused_moe "
    "model_executor.layers.mamba model_executor.models models reasoning third_party tool_parsers "
    "transformers_utils.configs transformers_utils.processors distributed.kv_transfer v1.attention"
)
_SETTINGS = f"""
[mypy]
follow_imports = skip
cache_dir = {os.devnull}
[mypy-vllm.*,msgspec.*,vllm.model_executor.models,vllm.model_executor.models.registry]
follow_imports = silent
[mypy-{",".join(f"vllm.{package}.*" for package in _UNREAD.split())}]
follow_imports = skip
"""


def supported_releases() -> list[tuple[int, int]]:
    """Return the oldest and the newest release that the extra allows."""
    [requirement] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    oldest, cap = re.fullmatch(r"vllm>=0\.(\d+),<0\.(\d+)", requirement).groups()
    return [(0, int(oldest)), (0, int(cap) - 1)]


def fetch_source(release: tuple[int, int], cache: Path) -> Path:
    """Return a folder with the Python files of a release's wheel. Only the first call downloads it."""
    folder = cache / "{}.{}".format(*release)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            options = (
                "--quiet",
                "--no-deps",
                "--no-cache-dir",
                "--only-binary=:all:",
                "--platform=manylinux_2_28_x86_64",
            )
            pip = sys.executable, "-m", "pip", "download", *options, "--dest", scratch, f"vllm=={folder.name}.*"
            subprocess.run(pip, check=True, timeout=600)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(Path(scratch, "source"), [name for name in wheel.namelist() if name.endswith(".py")])
            Path(scratch, "source").rename(folder)
    return folder


def calls_with_our_arguments(engine: Path) -> str:
    """Write, as calls, every entry that the engine's code puts in a dict of vLLM's arguments."""
    entries: dict[str, set[str]] = {callee: set() for callee in _ARGUMENTS.values()}
    for file in engine.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef) and node.name in _ARGUMENTS:
                entries[_ARGUMENTS[node.name]] |= _entries_in(node)
    assert all(entries.values())
    calls = (f"{callee}({entry}, **others)\n" for callee in entries for entry in sorted(entries[callee]))
    return _CALLS_HEADER + "".join(calls)


def _entries_in(node: ast.AST) -> set[str]:
    """Return `key=value` for the subscripts and dicts under a node, but not for dicts within those."""
    if isinstance(node, ast.Dict):
        return {
            f"{key.value}={repr(value.value) if isinstance(value, ast.Constant) else 'unknown'}"
            for key, value in zip(node.keys, node.values, strict=True)
            if isinstance(key, ast.Constant)
        }
    is_entry = isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", None), str)
    entries = [f"{node.slice.value}=unknown"] if is_entry else []
    return set().union(entries, *map(_entries_in, ast.iter_child_nodes(node)))


def mismatches(source: Path, files: list[Path]) -> list[str]:
    """Return mypy's line for each name or argument in the files that the vLLM in `source` does not have."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "mypy.ini").write_text(_SETTINGS)
        command = sys.executable, "-m", "mypy", "--config-file", f"{scratch}/mypy.ini", *map(str, files)
        variables = os.environ | {"MYPYPATH": str(source)}
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=600)
    assert re.search(r"Success|\(checked \d+", result.stdout), result.stdout + result.stderr
    return [line for line in result.stdout.splitlines() if re.search(_ERRORS, line)]


def variables_of(source: Path) -> set[str]:
    """Return the environment variables that a release reads."""
    return set(re.findall(r'(?m)^    "(VLLM_\w+)":', (source / "vllm/envs.py").read_text()))


def image_arguments_of(source: Path, module: str) -> set[str]:
    """Return the names of the tensors that one of a release's models takes for images."""
    text = (source / f"vllm/model_executor/models/{module}.py").read_text()
    [method] = re.findall(r"(?s)def _parse_and_validate_image_input\(.*?\n    def ", text)
    return set(re.findall(r'kwargs\.pop\(\s*"(\w+)"', method))
