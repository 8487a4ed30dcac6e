"""Starting the environment that a run's settings ask for."""

from contextlib import AsyncExitStack
from typing import Any

from verl_ext.config.settings import RolloutSettings
from verl_ext.environments.base import Environment
from verl_ext.environments.replay import Replay
from verl_ext.environments.single_turn import SingleTurn
from verl_ext.rewards.scorer import Scorer


async def start_environment(
    settings: RolloutSettings, tokenizer: Any, scorer: Scorer, cleanup: AsyncExitStack
) -> Environment:
    """Start the environment, and register its clean-up with `cleanup`."""
    if settings.trainer.replay_episodes:
        return Replay(tokenizer)
    cleanup.push_async_callback(scorer.close)
    await scorer.start()
    if not settings.agent:
        return SingleTurn(tokenizer, scorer)
    # A run without an agent does not pay for these imports.
    from verl_ext.environments.agent import Agent
    from verl_ext.environments.chat_renderer import ChatRenderer
    from verl_ext.environments.endpoint import Endpoint
    from verl_ext.environments.episode_function import EpisodeFunction
    from verl_ext.environments.episode_tools import Providers
    from verl_ext.environments.hosting.sessions import EpisodeProcessPool
    from verl_ext.environments.tool_loop import ToolLoop

    renderer = ChatRenderer(settings.agent, tokenizer)
    single_turn = SingleTurn(tokenizer, scorer)
    if settings.agent.episode_function:
        endpoint = Endpoint(takes_images=renderer.image_reader.reads_images)
        script = EpisodeFunction(endpoint)
        await endpoint.start()
        cleanup.push_async_callback(endpoint.close)
        processes = EpisodeProcessPool(settings.agent)
        cleanup.push_async_callback(processes.close)
        await processes.start()
        return Agent(renderer, script, processes.session, settings.reward, scorer, single_turn)
    providers = Providers(settings.agent)
    cleanup.push_async_callback(providers.close)
    await providers.start()
    return Agent(renderer, ToolLoop(renderer), providers.for_episode, settings.reward, scorer, single_turn)
