"""Running an agent that knows nothing of training: a function from a question to an answer, which calls OpenAI's API.

It finds the policy through the variables that OpenAI's clients read. Most agents make their client as their file is
imported, so each episode imports the file again, with its own key.
"""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from numbers import Real
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.core.text import encodable
from verl_ext.environments.hosting.chat import AgentTask, Chat
from verl_ext.system.variables import variables_set
from verl_ext.user_code import UserCode, UserFile
from verl_ext.user_code.files import forget_modules

_PROMPT_PARAMETERS = {"question", "prompt", "query", "messages"}
_PARAMETERS = _PROMPT_PARAMETERS | {"base_url", "api_key"}
_NOWHERE = "http://127.0.0.1:0/v1"
"""The URL during the first import, when there is no endpoint yet. No server can have this port."""
_imported_modules: defaultdict[str, set[str]] = defaultdict(set)
"""The modules that each agent's file imported when it was first loaded. Loading it again would not show them."""


def load_episode_function(code: UserCode) -> Callable[..., Any]:
    """Load an episode function. If it is an outside agent, wrap it as one."""
    modules = set(sys.modules)
    try:
        function = code.load()
    except UserError as error:
        if "OPENAI_" not in str(error):
            raise
        with _pointing_at(_NOWHERE, "none"):  # Its client cannot be made without a key.
            function = code.load()
        if not _is_outside_agent(function):
            raise
    if not _is_outside_agent(function):
        return function
    _imported_modules[str(code)].update(sys.modules.keys() - modules)
    return OutsideAgent(code)


class OutsideAgent:
    """The episode function for such an agent. What the agent returns is the episode's answer."""

    def __init__(self, code: UserCode) -> None:
        self._code = code
        if "openai" in sys.modules:  # The client imports these on first use, which would be in each episode.
            for name in ("openai.resources.chat", "openai.resources.responses"):
                with suppress(ImportError):
                    import_module(name)
        # openai-agents would otherwise send each episode to OpenAI's servers, with our key.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")

    def __call__(self, task: AgentTask, chat: Chat) -> Awaitable[None] | None:
        with ExitStack() as variables:
            variables.enter_context(_pointing_at(chat.base_url, chat.api_key))
            agent = self._import_again()
            output = agent(**_arguments(agent, task, chat))
            if inspect.isawaitable(output):
                return _finish(output, chat, variables.pop_all())
        chat.answer = _as_answer(output)
        return None

    def _import_again(self) -> Callable[..., Any]:
        if isinstance(self._code, UserFile):  # An object that was passed from Python has no file to import.
            main = self._code.module().__name__
            stale = {main, *_imported_modules[str(self._code)]}
            forget_modules(kept=sys.modules.keys() - stale, packages={main})
        return self._code.load()


async def _finish(output: Awaitable[Any], chat: Chat, variables: ExitStack) -> None:
    with variables:
        chat.answer = _as_answer(await output)


def _is_outside_agent(function: Callable[..., Any]) -> bool:
    """Say whether a function names the prompt among its parameters, and needs nothing that we do not have."""
    parameters = inspect.signature(function).parameters
    required = {
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    return bool(parameters.keys() & _PROMPT_PARAMETERS) and required <= _PARAMETERS


def _arguments(agent: Callable[..., Any], task: AgentTask, chat: Chat) -> dict[str, Any]:
    """Return the arguments that the agent names. Of those for the prompt, only the first is given."""
    question = next((each for each in reversed(task.messages) if each["role"] == "user"), task.messages[-1])["content"]
    names = inspect.signature(agent).parameters
    first = next(name for name in names if name in _PROMPT_PARAMETERS)
    offered = {first: task.messages if first == "messages" else question}
    offered |= {"base_url": chat.base_url, "api_key": chat.api_key}
    return {name: value for name, value in offered.items() if name in names}


def _as_answer(output: Any) -> str | None:
    """Return an agent's output as text. A whole state is refused: a scorer would find the tools' results in it."""
    if output is None:
        return None
    if isinstance(output, str | Real):
        return encodable(str(output))  # This also makes plain text of a library's own kind of string.
    raise TypeError(f"The agent returned a {type(output).__name__}. Return its answer as text or a number, or None.")


def _pointing_at(base_url: str, api_key: str) -> AbstractContextManager[None]:
    """Set the variables that OpenAI's clients read. LangChain and LiteLLM prefer an older name for the URL."""
    return variables_set({"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": api_key})
