"""A tool that runs the model's Python in the sandbox: with limits, and without your files, variables or network."""

import os

from verl_ext.sandbox import Limits, open_sandbox

SECONDS, SHOWN_CHARACTERS = 5, 1000
# Opened as the file loads, so that a machine without a sandbox is refused before the run starts.
SANDBOX = open_sandbox(Limits(timeout_s=SECONDS), url=os.environ.get("SANDBOX_FUSION_URL"))


def python(code: str) -> str:
    """Run a Python program, and return what it prints.

    Args:
        code: The whole program.
    """
    result = SANDBOX.run(code)
    if result.exceeded == "time":
        return f"The program did not end within {SECONDS} s."
    if result.exceeded:
        return _shortened(f"{result.stdout}\nThe program exceeded its limit on {result.exceeded}.")
    return _shortened(result.stdout + result.stderr)


def _shortened(text: str) -> str:
    """Keep both ends of a long text, since a result or an error usually comes last."""
    gap = "\n...\n"
    kept = (SHOWN_CHARACTERS - len(gap)) // 2
    return text if len(text) <= SHOWN_CHARACTERS else text[:kept] + gap + text[-kept:]
