"""A made-up episode, which shows how turns are joined and finds a chat template that cannot join them.

It runs none of the user's code, since tools may have side effects.
"""

from typing import Any, NamedTuple

from verl_ext.config.settings import AgentSettings
from verl_ext.core.episode import Episode, Turn
from verl_ext.core.errors import UserError
from verl_ext.core.model_input import Item, ModelInput
from verl_ext.core.task import Task
from verl_ext.data.cells import BadRow
from verl_ext.environments.agent import agent_request
from verl_ext.environments.chat_renderer import ChatRenderer, argument_schemas
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.rewards.request import RewardRequest
from verl_ext.tools.base import Conclusion

_RESULT = "12345"
_MAX_TRUTH_LENGTH = 2000
"""The most characters of the ground truth that the made-up answer quotes. A code task's may run to megabytes."""
_TEMPLATE_FIX = "Give another in actor_rollout_ref.model.custom_chat_template."


class Preview(NamedTuple):
    """The made-up episode, the reward request that it would make, and a warning if the call format looks wrong."""

    text: str
    """The episode's text, with the trained tokens between ⟦ and ⟧."""
    request: RewardRequest
    warning: str | None


class _ScriptedPolicy:
    """A policy that answers with whatever its `text` is set to."""

    seed = setup_seed = 0

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self.episode = Episode()
        self.text = ""

    async def sample(self, turn: Turn, may_continue: bool = False) -> None:
        renderer = self._renderer
        tokens = renderer.tokenizer.encode(self.text, add_special_tokens=False)
        if tokens[-1] not in renderer.end_token_ids:
            tokens += self._ending()
        turn.answer.add_sampled(tokens, [0.0] * len(tokens), version=0)

    def _ending(self) -> list[int]:
        """Return the template's end of turn, as far as a model would write it before it is stopped."""
        renderer, settings = self._renderer, self._renderer.settings
        closing = renderer.tokenizer.encode(renderer.template.turn_ends.before_user, add_special_tokens=False)
        for count, token in enumerate(closing, 1):
            text = renderer.decode(closing[:count])
            if token in renderer.end_token_ids + settings.stop_ids or any(stop in text for stop in settings.stop):
                return closing[:count]
        return list(renderer.end_token_ids[:1])


async def preview(settings: AgentSettings, tokenizer: Any, task: Task) -> Preview:
    """Run two scripted turns through the real conversation logic.

    Raise `UserError` if the template cannot join them.
    """
    unlimited = settings.replace(max_assistant_turns=None, prompts=settings.prompts.replace(max_response_length=2**31))
    renderer = ChatRenderer(unlimited, tokenizer)
    policy = _ScriptedPolicy(renderer)
    conversation = Conversation(renderer, task, policy)
    name, schema = next(iter(argument_schemas(task.tools).items()), ("", {}))  # the first tool, if any
    arguments = dict.fromkeys(schema.get("required") or (), "1")
    call, hand_over = renderer.call_format.write(name, arguments), renderer.call_format.stop or ""
    if len(renderer.encode(hand_over)) == 1 and not call.endswith(hand_over):
        call += hand_over
    policy.text = call if settings.tools else "Answer: 1"
    try:
        first = await conversation.ask(TurnRequest(task.messages))
        assert first
        message = {"role": "tool", "name": name, "tool_call_id": "0" * 9} if settings.tools else {"role": "user"}
        policy.text = f"Answer: {task.ground_truth!s:.{_MAX_TRUTH_LENGTH}}"
        last = await conversation.ask(TurnRequest([*first.messages, message | {"content": _RESULT}]))
    except BadRow as error:
        raise UserError(f"An episode's second turn cannot be rendered: {error}") from None
    if not last or _RESULT not in last.observed_text:
        raise UserError(f"The chat template leaves out messages of the role '{message['role']}'. {_TEMPLATE_FIX}")
    conversation.conclude(retries=0, seconds=0.0)
    text = "".join(
        f"{_text_of(turn.observed, renderer)}⟦{renderer.decode(turn.answer.tokens)}⟧" for turn in policy.episode.turns
    )
    facts = {"tool_rewards": [0.0], "tool_metrics": [{}]} if settings.tools else {}
    request = agent_request(task, policy, conversation, [last], Conclusion(facts=facts))
    return Preview(text, request, renderer.format_warning)


def _text_of(observed: ModelInput, renderer: ChatRenderer) -> str:
    return "".join(
        f"<image: {len(chunk.tokens)} tokens>" if isinstance(chunk, Item) else renderer.decode(chunk)
        for chunk in observed.chunks()
    )
