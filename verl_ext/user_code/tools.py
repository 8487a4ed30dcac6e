"""A user's tools, however they were given: as functions, a file of them, verl's classes, or an environment."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from verl_ext.compat.verl.names import FUNCTION_TOOL_REGISTRY, verl_names
from verl_ext.core.errors import UserError
from verl_ext.core.redaction import without_known_secrets
from verl_ext.user_code.files import UserFile, describe
from verl_ext.user_code.objects import UserObject
from verl_ext.user_code.verl_tools import ToolClass

RELEASING = ("close", "aclose", "release")
"""An environment's method of such a name is called as the episode ends, if it needs no argument."""


@dataclass(frozen=True)
class Tool:
    name: str
    function: Callable[..., Any] | None = None
    instance: Any = None
    """Of one of verl's classes, in place of a function."""
    given_schema: Any = None

    @property
    def kind(self) -> Literal["plain", "async", "class"]:
        return "class" if self.instance else "async" if inspect.iscoroutinefunction(self.function) else "plain"

    def schema(self) -> dict[str, Any]:
        given = self.given_schema
        schema = given.model_dump(exclude_unset=True, exclude_none=True) if hasattr(given, "model_dump") else given
        schema = schema or _schema_of(self.name, self.function)
        return schema | {"function": schema["function"] | {"name": self.name}}


@dataclass(frozen=True)
class ToolDescription:
    name: str
    kind: Literal["plain", "async", "class", "method"]
    schema: dict[str, Any]


@dataclass(frozen=True)
class Toolbox:
    """It travels to other processes, and runs none of the user's code until it is loaded."""

    functions: tuple[UserObject, ...] = ()
    file: UserFile | None = None
    classes: tuple[ToolClass, ...] = ()
    environment: UserFile | UserObject | None = None

    @property
    def codes(self) -> list[UserFile | UserObject]:
        return [code for code in (*self.functions, self.file, self.environment) if code] + [
            tool.code for tool in self.classes
        ]

    def digests(self, with_secrets: bool = False) -> list[Any]:
        """A secret may change between a run and its resume. Formats 1 and 2 had it in the digest."""
        codes = [*self.functions, self.file, self.environment]
        configs = [tool.config if with_secrets else without_known_secrets(tool.config) for tool in self.classes]
        classes = [[tool.code.digest, config] for tool, config in zip(self.classes, configs, strict=True)]
        return [code and (code.digest_with_secrets if with_secrets else code.digest) for code in codes] + classes

    def load(self) -> list[Tool]:
        """All but the environment's, which belong to an episode."""
        tools = [_function_tool(code.load()) for code in self.functions]
        with verl_names():
            tools += _tools_in(self.file.module(), self.file.path) if self.file else []
            for instance in (own.build() for own in self.classes):
                tools.append(Tool(instance.name, instance=instance, given_schema=instance.tool_schema))
        return tools

    def describe(self) -> list[ToolDescription]:
        tools = [ToolDescription(tool.name, tool.kind, tool.schema()) for tool in self.load()]
        for method in methods_of(_environment_class(self.environment)) if self.environment else ():
            tools.append(ToolDescription(method.name, "method", method.schema()))
        names = [tool.name for tool in tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"Two tools are named '{repeated[0]}'. Rename one.")
        return tools


def methods_of(kind: type) -> list[Tool]:
    """An environment's tools. They are bound to the class, which is enough to read their signatures."""
    tools = []
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        is_method = inspect.isfunction(inspect.getattr_static(kind, name))
        bound = types.MethodType(member, kind) if is_method else member
        if not (name.startswith("_") or name in ("reset", "get_reward") or releases(name, bound)):
            tools.append(Tool(name, bound))
    return tools


def releases(name: str, method: Any) -> bool:
    return name in RELEASING and callable(method) and not required_arguments(method)


def required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that it names, or all if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in offered.items() if takes_all or key in parameters}


def _environment_class(code: UserFile | UserObject) -> type:
    factory = code.load()
    if needed := required_arguments(factory):
        raise UserError(f"The environment {code} needs '{needed[0]}' to be made. Take a row's values in reset().")
    if inspect.isclass(kind := _without_partial(factory)):
        return kind
    try:
        return type(factory())
    except Exception as error:
        raise UserError(f"Making the environment {code} failed:\n{describe(error)}") from None


def _without_partial(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _function_tool(function: Callable[..., Any]) -> Tool:
    name = getattr(_without_partial(function), "__name__", type(function).__name__)
    if not name.isidentifier():
        raise UserError("A tool needs a name and type hints, which a lambda lacks. Write it with def.")
    return Tool(name, function)


def _tools_in(module: types.ModuleType, path: str) -> list[Tool]:
    registry = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", FUNCTION_TOOL_REGISTRY)
    package = module.__name__.partition(".")[0]
    marked = [entry for entry in registry.values() if entry.fn.__module__.partition(".")[0] == package]
    tools = [Tool(entry.name, entry.fn, given_schema=entry.tool_schema) for entry in marked] or [
        Tool(name, member)
        for name, member in vars(module).items()
        if inspect.isfunction(inspect.unwrap(member)) and member.__module__ == module.__name__ and name[0] != "_"
    ]
    if not tools:
        raise UserError(f"{path} defines no tool. Write each as a function whose name has no leading underscore.")
    return tools


def _schema_of(name: str, function: Any) -> dict[str, Any]:
    """As transformers writes it, which is what models are trained on. Descriptions may be missing, hints may not."""
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    source, fixed = _without_partial(function), getattr(function, "keywords", {})
    parameters = [own for own in inspect.signature(function).parameters.values() if own.name not in fixed]
    if odd := [own.name for own in parameters if own.kind not in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)]:
        raise UserError(f"The tool '{name}' takes '{odd[0]}', which a model cannot pass by name. Name each argument.")
    if bare := [own.name for own in parameters if own.annotation is own.empty]:
        raise UserError(f"The tool '{name}' has no type hint for '{bare[0]}'. Add one, as in `{bare[0]}: str`.")
    text, described, returns = parse_google_format_docstring(inspect.getdoc(source) or "")
    described, names = described or {}, [*(own.name for own in parameters), "return"]

    def stand_in() -> None:
        """It has the hints and the signature that the model is to see, and a docstring with every argument."""

    listing = "".join(f"\n    {own.name}: {described.get(own.name) or own.name}" for own in parameters)
    stand_in.__doc__ = f"{text or name}\n\nArgs:{listing}\n" if parameters else f"{text or name}\n"
    stand_in.__doc__ += f"\nReturns:\n    {returns}\n" if returns else ""
    vars(stand_in)["__signature__"] = inspect.Signature(parameters)
    try:
        hints = typing.get_type_hints(source if inspect.isroutine(source) else source.__call__)
        stand_in.__annotations__ = {key: hint for key, hint in hints.items() if key in names}
        return get_json_schema(stand_in)
    except Exception as error:
        raise UserError(f"The type hints of the tool '{name}' have no JSON schema: {error}") from None
