"""Agent routing: decides whether a row goes to the agent or gets a single turn, and which tools its prompt offers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from verl_ext.compat.verl.keys import AGENT
from verl_ext.config.settings import AgentRouting
from verl_ext.data.cells import BadRow, as_text, decoded, parse_serialised, without_nulls

ENVIRONMENT = "environment"
"""TRL's column that chooses among several environments."""


@dataclass(frozen=True)
class RowRoute:
    """What one row asks for in verl's `agent_name` and `tool_selection`, and what it gets."""

    agent_name: str
    tool_selection: list[str]
    uses_agent: bool
    tools: list[dict[str, Any]]
    """The schemas to give the chat template."""


def route_row(extra_info: dict[str, Any], routing: AgentRouting | None) -> RowRoute:
    """Route a row by its `extra_info`, which includes its other columns. `routing` is None if the run has no agent."""
    name = as_text(extra_info.get("agent_name")).strip()
    row_tools = _tool_schemas(extra_info.get("tools"))
    if routing is None:
        return RowRoute(name, tool_selection=[], uses_agent=False, tools=row_tools)
    if name not in ("", "single_turn_agent", "tool_agent"):
        raise BadRow(
            f"the agent_name '{name}' is not supported. Use tool_agent or single_turn_agent, or write the loop as an "
            f"episode function in {AGENT}.function."
        )
    uses_agent = name == "tool_agent" if name else routing.by_default
    environment = chosen_environment(extra_info, routing) if uses_agent else None
    if not (uses_agent and routing.tools):
        return RowRoute(name, tool_selection=[], uses_agent=uses_agent, tools=row_tools)
    chosen = decoded(parse_serialised(extra_info.get("tool_selection"))) or list(map(tool_name, row_tools))
    selection = list(map(str, chosen if isinstance(chosen, list) else [chosen]))
    tools = routing.tools if environment is None else routing.environments[environment]
    offered = [tool for tool in tools if not selection or tool_name(tool) in selection]
    return RowRoute(name, tool_selection=selection, uses_agent=True, tools=offered)


def chosen_environment(extra_info: dict[str, Any], routing: AgentRouting | None) -> str | None:
    """Return the name of a row's environment, or None unless the run has several."""
    if not (routing and routing.environments):
        return None
    if (name := as_text(extra_info.get(ENVIRONMENT))) not in routing.environments:
        raise BadRow(f"its column '{ENVIRONMENT}' has {name!r:.80}. Give one of: {', '.join(routing.environments)}.")
    return name


def routing_warnings(routes: Iterable[RowRoute], routing: AgentRouting | None) -> Iterator[str]:
    """Warn where the rows and the run's tools do not fit each other."""
    rows = list(routes)
    if not routing:
        if names := sorted({row.agent_name for row in rows} - {"", "single_turn_agent"}):
            yield f"Rows ask for the agent '{names[0]}', but there are no tools, so they get a single turn."
        return
    agent_rows = [row for row in rows if row.uses_agent]
    known = list(map(tool_name, routing.tools))
    used = {tool_name(tool) for row in agent_rows for tool in row.tools}
    if not agent_rows:
        yield (
            f"No row uses the tools or the agent: all {len(rows)} examined get a single turn. Set "
            f"{AGENT}.default_agent_loop=tool_agent, or give rows the agent_name tool_agent."
        )
    elif unused := [name for name in known if name not in used]:
        column = f"{ENVIRONMENT} or tool_selection" if routing.environments else "tool_selection"
        yield f"No row uses the tool '{unused[0]}': the {column} of all {len(rows)} examined leaves it out."
    if unknown := sorted({name for row in agent_rows for name in row.tool_selection} - set(known)):
        yield f"Rows select the tool '{unknown[0]}', but there are only: {', '.join(known)}."


def tool_name(schema: dict[str, Any]) -> str:
    return schema.get("function", schema)["name"]


def _tool_schemas(cell: Any) -> list[dict[str, Any]]:
    """Return the schemas in a `tools` cell. If it holds something else, such as a list of words, it has none."""
    entries = parse_serialised(cell) if isinstance(cell, str | bytes) else without_nulls(decoded(cell))
    entries = list(map(parse_serialised, entries)) if isinstance(entries, list) else []
    return entries if all(map(is_schema, entries)) else []


def is_schema(entry: Any) -> bool:
    """Say whether a value is a tool's schema, in OpenAI's form or as the bare function."""
    if not isinstance(entry, dict):
        return False
    function = entry.get("function", entry if "parameters" in entry else None)
    return isinstance(function, dict) and isinstance(function.get("name"), str)
