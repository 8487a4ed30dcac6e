"""An OpenEnv server whose task is to type a word."""

import random
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

WORDS = ["apple", "bridge", "candle", "desert", "engine", "forest", "garden", "harbor", "island", "jungle"]


class Typing(Action):
    """Type a text."""

    text: str


class Screen(Observation):
    """What the screen shows."""

    text: str


class Typewriter(Environment):
    """Shows a word, and pays 1 if the first action types it."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **kwargs: Any) -> Screen:
        self._word = random.Random(seed).choice(WORDS)
        return Screen(text=f"The word is {self._word}.")

    def step(self, action: Typing, **kwargs: Any) -> Screen:
        is_right = action.text == self._word
        return Screen(text="Right." if is_right else "Wrong.", reward=float(is_right), done=True)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Typewriter, Typing, Screen, max_concurrent_envs=16)
