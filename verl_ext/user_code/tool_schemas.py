"""The JSON schema that tells a model how to call a Python function."""

import functools
import inspect
import typing
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.user_code.internals import parse_docstring


def without_partial(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def function_schema(name: str, function: Any) -> dict[str, Any]:
    """Return the schema as transformers writes it, since that is what models are trained on.

    transformers insists on a description of every argument, and we need only type hints. So it is given a stand-in
    function whose docstring is complete.
    """
    from transformers.utils import get_json_schema

    original = without_partial(function)
    bound = getattr(function, "keywords", {})  # the arguments that a partial has fixed, which the model does not see
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    if unnamed := [p.name for p in parameters if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]:
        raise UserError(
            f"The tool '{name}' takes '{unnamed[0]}', which a model cannot pass by name. Name each argument."
        )
    if untyped := [p.name for p in parameters if p.annotation is p.empty]:
        raise UserError(f"The tool '{name}' has no type hint for '{untyped[0]}'. Add one, as in `{untyped[0]}: str`.")
    summary, descriptions, returns = parse_docstring(inspect.getdoc(original) or "")
    names = [parameter.name for parameter in parameters]

    def stand_in() -> None: ...

    listing = "".join(f"\n    {argument}: {descriptions.get(argument) or argument}" for argument in names)
    stand_in.__doc__ = f"{summary or name}\n\nArgs:{listing}\n" if parameters else f"{summary or name}\n"
    stand_in.__doc__ += f"\nReturns:\n    {returns}\n" if returns else ""
    vars(stand_in)["__signature__"] = inspect.Signature(parameters)
    try:
        hints = typing.get_type_hints(original if inspect.isroutine(original) else original.__call__)
        stand_in.__annotations__ = {key: hint for key, hint in hints.items() if key in (*names, "return")}
        return get_json_schema(stand_in)
    except Exception as error:
        raise UserError(f"The type hints of the tool '{name}' have no JSON schema: {error}") from None
