"""Describing the hardware and library versions of this process, since a change in them can change rounding."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from verl_ext.system.machine import query_gpus

LIBRARIES = "torch", "triton", "transformers", "tokenizers", "numpy", "peft", "vllm", "math-verify", "sympy", "pillow"
_VECTOR_INSTRUCTIONS = re.compile(r"avx|amx|fma|sve|asimd|bf16|i8mm")
_INSTRUCTION_LIMITS = "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"


def machine_conditions(device: str) -> dict[str, str]:
    """Return a description of the processor, any GPUs, our code and each library, for a resume to compare."""
    conditions = {"processor": _processor(), "verl-ext": _source_digest()}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            conditions[library] = version(library)
    if device == "cuda":
        conditions["GPU"] = ", ".join(sorted(set(query_gpus("name,driver_version"))))
    return conditions


def _processor() -> str:
    """Name the processor and its vector instructions, because virtual machines give many processors one name."""
    fields: dict[str, str] = {}
    with suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", first_core))  # lines such as "model name : AMD EPYC"
    flags = fields.get("flags", fields.get("Features", ""))  # x86's name, then Arm's
    instructions = sorted(filter(_VECTOR_INSTRUCTIONS.match, flags.split()))
    name = fields.get("model name") or f"{platform.machine()} {fields.get('CPU part', platform.processor())}"
    limits = [f"{variable}={os.environ[variable]}" for variable in _INSTRUCTION_LIMITS if os.environ.get(variable)]
    return " ".join([name, f"(instructions {_short_digest(' '.join(instructions).encode())})", *limits])


@cache
def _source_digest() -> str:
    """Hash our source files, because a checkout can change while its version number stays the same."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"code {_short_digest(b''.join(file.read_bytes() for file in files))}"


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
