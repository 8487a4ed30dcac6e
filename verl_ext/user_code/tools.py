"""A user's tools, however they were given: as functions, a file of them, verl's classes, or an environment."""

import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from verl_ext.compat.verl.names import decorated_tools, verl_stand_ins
from verl_ext.core.errors import UserError
from verl_ext.core.redaction import without_known_secrets
from verl_ext.user_code.files import UserFile
from verl_ext.user_code.objects import UserObject
from verl_ext.user_code.tool_classes import ToolClass
from verl_ext.user_code.tool_schemas import function_schema, without_partial
from verl_ext.user_code.tracebacks import describe

CLEANUP_METHODS = ("close", "aclose", "release")
"""The names of an environment's clean-up method, which is called when the episode ends if it needs no argument."""


@dataclass(frozen=True)
class Tool:
    """A loaded tool, ready to be called: either a function or an instance of one of verl's tool classes."""

    name: str
    function: Callable[..., Any] | None = None
    instance: Any = None
    given_schema: Any = None
    """The schema that the user wrote. Without one, it is derived from the function."""

    @property
    def kind(self) -> Literal["plain", "async", "class"]:
        if self.instance:
            return "class"
        return "async" if inspect.iscoroutinefunction(self.function) else "plain"

    def schema(self) -> dict[str, Any]:
        schema = self.given_schema
        if hasattr(schema, "model_dump"):  # one of verl's pydantic models
            schema = schema.model_dump(exclude_unset=True, exclude_none=True)
        schema = schema or function_schema(self.name, self.function)
        return schema | {"function": schema["function"] | {"name": self.name}}


@dataclass(frozen=True)
class ToolDescription:
    """What a process knows of a tool without loading the user's code."""

    name: str
    kind: Literal["plain", "async", "class", "method", "server"]
    """A plain or an async function, one of verl's tool classes, a method of the environment, or a server's tool."""
    schema: dict[str, Any]
    environment: str | None = None
    """If the run has several environments, the name of the one whose method this is."""


@dataclass(frozen=True)
class Toolbox:
    """The tools that are written in Python. It can be pickled, and runs none of them until `load` or `describe`."""

    functions: tuple[UserObject, ...] = ()
    file: UserFile | None = None
    classes: tuple[ToolClass, ...] = ()
    environment: UserFile | UserObject | None = None

    @property
    def codes(self) -> list[UserFile | UserObject]:
        codes = [*self.functions, self.file, self.environment, *(tool.code for tool in self.classes)]
        return [code for code in codes if code]

    def digests(self) -> list[Any]:
        """Return what identifies the tools on a resume. Secrets are left out, since they may be rotated."""
        classes = [[tool.code.digest, without_known_secrets(tool.entry.config)] for tool in self.classes]
        return [code.digest if code else None for code in (*self.functions, self.file, self.environment)] + classes

    def load(self) -> list[Tool]:
        """Load every tool but the environment's methods, since each episode makes its own environment."""
        tools = [_function_tool(code.load()) for code in self.functions]
        with verl_stand_ins():
            if self.file:
                tools += _tools_in(self.file.module(), self.file.path)
            for instance in (tool_class.build() for tool_class in self.classes):
                tools.append(Tool(instance.name, instance=instance, given_schema=instance.tool_schema))
        return tools

    def describe(self) -> list[ToolDescription]:
        """Load and check every tool, the environment's methods included."""
        tools = [ToolDescription(tool.name, tool.kind, tool.schema()) for tool in self.load()]
        _require_distinct(shared := list(tools))
        for name, factory in environment_factories(self.environment).items():
            label = f"{self.environment}" if name is None else f"'{name}' of {self.environment}"
            methods = _method_tools(_environment_class(factory, label))
            described = [ToolDescription(method.name, "method", method.schema(), name) for method in methods]
            _require_distinct(shared + described)  # Two environments may each have a `step`.
            tools += described
        return tools


def environment_factories(code: UserFile | UserObject | None) -> dict[str | None, Callable[[], Any]]:
    """Load what makes a run's environments. As in TRL, there may be a dict of them. A single one is named None."""
    if code is None:
        return {}
    named = getattr(code.module(), code.name, None) if isinstance(code, UserFile) else code.load()
    if not isinstance(named, Mapping):
        return {None: code.load()}
    if not (named and all(isinstance(name, str) and callable(factory) for name, factory in named.items())):
        raise UserError(f"The environments {code} must map names to classes, as in {{'game': Game}}.")
    return dict(named)


def _require_distinct(tools: list[ToolDescription]) -> None:
    names = [tool.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tools are named '{repeated[0]}'. Rename one.")


def _method_tools(environment: type) -> list[Tool]:
    """Return an environment's tools. They are bound to the class, which is enough to read their signatures."""
    tools = []
    for name, member in inspect.getmembers(environment, inspect.isroutine):
        is_method = inspect.isfunction(inspect.getattr_static(environment, name))
        bound = types.MethodType(member, environment) if is_method else member
        if not (name.startswith("_") or name in ("reset", "get_reward") or is_cleanup_method(name, bound)):
            tools.append(Tool(name, bound))
    return tools


def is_cleanup_method(name: str, method: Any) -> bool:
    """Tell whether this attribute of an environment is its clean-up method."""
    return name in CLEANUP_METHODS and callable(method) and not required_arguments(method)


def required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def accepted_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Return the offered keyword arguments that the function names, or all of them if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in offered.items() if takes_all or key in parameters}


def _environment_class(factory: Callable[[], Any], label: str) -> type:
    """Return the class of the environments that `factory` makes. A function is called once to find out."""
    if needed := required_arguments(factory):
        raise UserError(f"The environment {label} needs '{needed[0]}' to be made. Take a row's values in reset().")
    if inspect.isclass(environment := without_partial(factory)):
        return environment
    try:
        return type(factory())
    except Exception as error:
        raise UserError(f"Making the environment {label} failed:\n{describe(error)}") from None


def _function_tool(function: Callable[..., Any]) -> Tool:
    name = getattr(without_partial(function), "__name__", type(function).__name__)
    if not name.isidentifier():
        raise UserError("A tool needs a name and type hints, which a lambda lacks. Write it with def.")
    return Tool(name, function)


def _tools_in(module: types.ModuleType, path: str) -> list[Tool]:
    """Return the functions that the file marks with verl's `@function_tool` or, if there are none, its public ones."""
    if decorated := decorated_tools(module):
        return [Tool(entry.name, entry.fn, given_schema=entry.tool_schema) for entry in decorated]
    tools = [
        Tool(name, member)
        for name, member in vars(module).items()
        if inspect.isfunction(inspect.unwrap(member)) and member.__module__ == module.__name__ and name[0] != "_"
    ]
    if not tools:
        raise UserError(f"{path} defines no tool. Write each as a function whose name has no leading underscore.")
    return tools
