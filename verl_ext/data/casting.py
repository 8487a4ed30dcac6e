"""Whether an agent plays a row, and which tools its prompt offers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from verl_ext.config.settings import AgentRouting
from verl_ext.data.cells import BadRow, as_text, decoded, unpacked, without_nulls

_AGENT = "actor_rollout_ref.rollout.agent"


@dataclass(frozen=True)
class Part:
    """What a row asks for, and what it gets."""

    agent_name: str
    selection: list[str]
    is_played: bool
    tools: list[dict[str, Any]]


def cast(extra_info: dict[str, Any], casting: AgentRouting | None) -> Part:
    """`extra_info` has the columns that have no other role, too."""
    name, own = as_text(extra_info.get("agent_name")).strip(), _schemas(extra_info.get("tools"))
    if casting and name not in ("", "single_turn_agent", "tool_agent"):
        raise BadRow(
            f"the agent_name '{name}' is not supported. Use tool_agent or single_turn_agent, or write the loop as an "
            f"episode function in {_AGENT}.function."
        )
    is_played = bool(casting) and (name == "tool_agent" if name else bool(casting and casting.by_default))
    if not (casting and casting.tools and is_played):
        return Part(name, [], is_played, own)
    chosen = decoded(unpacked(extra_info.get("tool_selection"))) or list(map(tool_name, own))
    selection = list(map(str, chosen if isinstance(chosen, list) else [chosen]))
    return Part(
        name, selection, True, [tool for tool in casting.tools if not selection or tool_name(tool) in selection]
    )


def casting_warnings(parts: Iterable[Part], casting: AgentRouting | None) -> Iterator[str]:
    rows = list(parts)
    if not casting:
        if names := sorted({row.agent_name for row in rows} - {"", "single_turn_agent"}):
            yield f"Rows ask for the agent '{names[0]}', but there are no tools, so they get a single turn."
        return
    played, known = [row for row in rows if row.is_played], list(map(tool_name, casting.tools))
    used = {tool_name(tool) for row in played for tool in row.tools}
    if not played:
        yield (
            f"No row uses the tools or the agent: all {len(rows)} examined get a single turn. Set "
            f"{_AGENT}.default_agent_loop=tool_agent, or give rows the agent_name tool_agent."
        )
    elif unused := [name for name in known if name not in used]:
        yield f"No row uses the tool '{unused[0]}': the tool_selection of all {len(rows)} examined leaves it out."
    if unknown := sorted({name for row in played for name in row.selection} - set(known)):
        yield f"Rows select the tool '{unknown[0]}', but there are only: {', '.join(known)}."


def tool_name(schema: dict[str, Any]) -> str:
    return schema.get("function", schema)["name"]


def _schemas(cell: Any) -> list[dict[str, Any]]:
    """A `tools` column that holds something else, such as a list of words, is a column like any other."""
    entries = unpacked(cell) if isinstance(cell, str | bytes) else without_nulls(decoded(cell))
    entries = list(map(unpacked, entries)) if isinstance(entries, list) else []
    return entries if all(map(is_schema, entries)) else []


def is_schema(entry: Any) -> bool:
    """In OpenAI's form, or as the bare function."""
    if not isinstance(entry, dict):
        return False
    function = entry.get("function", entry if "parameters" in entry else None)
    return isinstance(function, dict) and isinstance(function.get("name"), str)
