"""Reading `tool_choice`, `parallel_tool_calls` and the response format, which both APIs have."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError

from verl_ext.data.routing import is_schema, tool_name
from verl_ext.environments.endpoint.errors import InvalidRequest
from verl_ext.environments.hosting.chat import ReplyRules


def checked_tools(tools: Any) -> list[Any]:
    """Return a request's tools. OpenAI's other kinds, such as web search, would have to run on this server."""
    if not (isinstance(tools, list) and all(map(is_schema, tools))):
        raise InvalidRequest("'tools' must be a list of functions, each with a name. No other kind is served.", "tools")
    for tool in tools:
        if not isinstance(tool.get("function", tool).get("parameters") or {}, dict):
            raise InvalidRequest(f"The parameters of '{tool_name(tool):.80}' must be a JSON schema.", "tools")
    return tools


def reply_rules(body: dict[str, Any], tools: list[Any], json_schema: dict[str, Any] | None) -> ReplyRules:
    """Return what a request demands of its reply. One that must be a call has no text that a schema could apply to."""
    offered = tuple(map(tool_name, tools))
    max_calls = 1 if body.get("parallel_tool_calls") is False and tools else None
    choice = body.get("tool_choice", "auto")
    # The chat API nests what the Responses API has flat: {"type": "function", "function": {"name": "add"}}.
    if isinstance(choice, dict) and isinstance(nested := choice.get(str(choice.get("type"))), dict):
        choice = choice | nested
    match choice:
        case "auto":
            return ReplyRules(max_calls=max_calls, json_schema=json_schema)
        case "none":
            return ReplyRules(max_calls=0 if tools else None, json_schema=json_schema)
        case "required":
            names = _offered_names(tools, offered)
            return ReplyRules(must_call=names, may_call=names, max_calls=max_calls)
        case {"type": "function"}:
            names = _offered_names([choice], offered)
            return ReplyRules(must_call=names, may_call=names, max_calls=1)
        case {"type": "allowed_tools", "mode": "required", "tools": list(allowed)}:
            names = _offered_names(allowed, offered)
            return ReplyRules(must_call=names, may_call=names, max_calls=max_calls)
        case {"type": "allowed_tools", "mode": "auto", "tools": list(allowed)}:
            return ReplyRules(may_call=_offered_names(allowed, offered), max_calls=max_calls, json_schema=json_schema)
    raise InvalidRequest("'tool_choice' must be none, auto, required, a function or allowed_tools.", "tool_choice")


def json_schema_of(response_format: Any, param: str) -> dict[str, Any] | None:
    """Return the schema that a reply must fit, or None for plain text. `param` is the field's name in this API."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return _checked_schema(schema, param)
        case {"type": "json_schema", "schema": dict(schema)}:
            return _checked_schema(schema, param)
    raise InvalidRequest(f"The type of '{param}' must be text, json_object, or json_schema with a schema.", param)


def _checked_schema(schema: dict[str, Any], param: str) -> dict[str, Any]:
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InvalidRequest(f"The schema in '{param}' is invalid: {error.message:.300}", param) from None
    return schema


def _offered_names(chosen: list[Any], offered: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names of the chosen tools, of which there must be one at least, and all among those offered."""
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in chosen]
    names = [function.get("name") if isinstance(function, dict) else None for function in functions]
    if not names or any(name not in offered for name in names):
        raise InvalidRequest("'tool_choice' asks for a tool that is not in 'tools'.", "tool_choice")
    return tuple(name for name in dict.fromkeys(offered) if name in names)
