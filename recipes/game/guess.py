"""A game as an episode function: guess a number from hints."""

import re
from typing import Any

GUESSES = 4


async def play(task: Any, chat: Any) -> dict[str, float]:
    secret = int(task.ground_truth)
    for guesses in range(1, GUESSES + 1):
        reply = await chat.generate(max_tokens=12)
        if not (number := re.search(r"\d{1,9}", reply.text)):
            chat.add("user", "Reply with one number.")
        elif int(number[0]) == secret:
            return {"score": 1 - 0.1 * (guesses - 1), "acc": 1, "guesses": guesses}
        else:
            chat.add("user", "Too high." if int(number[0]) > secret else "Too low.")
    return {"score": 0, "acc": 0, "guesses": GUESSES}
