"""Stand-ins for the names that users' tool files import from verl.

If verl is not installed, `verl_stand_ins` makes them importable under verl's module names while such a file loads.
"""

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict

from verl_ext.core.errors import UserError


class _OpenModel(BaseModel):
    """A model that also keeps keys for which it has no field, such as the `items` of an array."""

    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_OpenModel):
    """The schema of one argument of a tool."""

    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_OpenModel):
    """The schema of all the arguments of a tool."""

    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_OpenModel):
    """A tool's name, description and arguments."""

    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()


class OpenAIFunctionToolSchema(_OpenModel):
    """A tool's whole schema, as a chat template takes it in `tools=`."""

    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    """What a tool class returns for the model to read."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


@dataclass
class AgentData:
    """What a tool class gets as `agent_data`: the state of the episode that calls it."""

    messages: list[dict[str, Any]]
    request_id: str
    tools_kwargs: dict[str, Any]
    extra_fields: dict[str, Any]


class BaseTool:
    """The base of verl's tool classes. A subclass defines `execute`, and may keep state by `instance_id`."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema  # set first, because `get_openai_tool_schema` may read it
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("It has no schema. Give a tool_schema in the YAML, or define get_openai_tool_schema().")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or f"{random.getrandbits(128):032x}", ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> tuple[Any, float, Any]:
        raise NotImplementedError(f"{type(self).__name__} defines no execute().")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Free whatever `create` acquired. The base class acquires nothing."""


@dataclass(frozen=True)
class FunctionTool:
    """A function that `function_tool` has registered, with verl's field names."""

    name: str
    fn: Callable[..., Any]
    tool_schema: Any


FUNCTION_TOOL_REGISTRY: dict[Callable[..., Any], FunctionTool] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """verl's decorator that marks a function as a tool. It works with and without arguments."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tool_name = name if isinstance(name, str) else function.__name__
        FUNCTION_TOOL_REGISTRY[function] = FunctionTool(tool_name, function, schema)
        return function

    return register(name) if callable(name) else register


def decorated_tools(module: ModuleType) -> list[FunctionTool]:
    """Return the functions in the module's package that `function_tool` has marked, be it verl's or the stand-in."""
    registry = getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", FUNCTION_TOOL_REGISTRY)
    package = module.__name__.partition(".")[0]
    return [tool for tool in registry.values() if tool.fn.__module__.partition(".")[0] == package]


def rollout_trace_op(function: Any) -> Any:
    """verl's tracing decorator. There is no tracing here, so the function stays as it is."""
    return function


_SCHEMAS = [OpenAIFunctionToolSchema, OpenAIFunctionSchema, OpenAIFunctionParametersSchema]
_SUPPLIED: dict[str, list[Any]] = {
    "verl": [],
    "verl.tools": [],
    "verl.tools.base_tool": [BaseTool, OpenAIFunctionToolSchema, ToolResponse],
    "verl.tools.schemas": [*_SCHEMAS, OpenAIFunctionPropertySchema, ToolResponse],
    "verl.tools.function_tool": [function_tool],
    "verl.utils": [],
    "verl.utils.rollout_trace": [rollout_trace_op],
    "verl.experimental": [],
    "verl.experimental.agent_loop": [],
    "verl.experimental.agent_loop.tool_agent_loop": [AgentData],
}


_FOR_TOOLS = {name: {member.__name__: member for member in members} for name, members in _SUPPLIED.items()}
_TOOL_ADVICE = (
    "Without verl, only its BaseTool, tool schemas, function_tool and rollout_trace_op are supplied. "
    "Write a custom agent loop as an episode function in actor_rollout_ref.rollout.agent.function."
)


@contextmanager
def verl_stand_ins(modules: dict[str, dict[str, Any]] = _FOR_TOOLS, advice: str = _TOOL_ADVICE) -> Iterator[None]:
    """Make stand-ins for verl's modules importable within the block, unless verl itself is installed.

    `modules` gives the members of each module, parents first. `advice` is added to the error of a file that imports
    anything else from verl.
    """
    # A plain folder named verl, such as a clone beside the user's files, has no origin and is not an installed verl.
    if "verl" in sys.modules or getattr(importlib.util.find_spec("verl"), "origin", None):
        yield
        return
    for name, members in modules.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(members, __path__=[])  # a `__path__` makes it a package
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    except UserError as error:
        if "'verl." not in str(error).splitlines()[-1]:  # as in "No module named 'verl.workers'"
            raise
        raise UserError(f"{error}\n{advice}") from None
    finally:
        for name in modules:
            del sys.modules[name]
