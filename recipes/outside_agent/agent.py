"""An agent that was written for OpenAI's API, with the `openai` client alone."""

import json
from typing import Any

import openai
import openai.resources.chat  # otherwise the client would import it again in each episode

ADD: Any = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}},
    },
}


def agent(client: openai.OpenAI, question: str) -> str:
    """An ordinary tool-calling loop, which knows nothing of training."""
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(3):
        try:
            message = client.chat.completions.create(model="any", messages=messages, tools=[ADD]).choices[0].message
        except openai.BadRequestError as error:
            if error.code == "context_length_exceeded":
                return ""
            raise
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": add(call)})
    return message.content or ""


def add(call: Any) -> str:
    try:
        arguments = json.loads(call.function.arguments)
        return str(arguments["a"] + arguments["b"])
    except (KeyError, TypeError):
        return "Give two numbers, a and b."


def answer(question: str) -> str:
    """The agent's entry point, which can be trained as it is."""
    return agent(openai.OpenAI(), question)


async def play(task: Any, chat: Any) -> None:
    """The same from an episode function, which also sees the row and could return a score."""
    with openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        agent(client, task.messages[-1]["content"])
