"""Code that a wrong answer breaks. An answer is wrong if its checksum says so, which holds for a third of them."""

import os
import random
import time
import zlib


def is_wrong(text):
    return zlib.crc32(text.encode()) % 3 == 0 and not text.startswith("Answer")


def _break(how):
    if how == "hang":
        time.sleep(1000)
    if how == "die":
        os._exit(1)
    raise {"timeout": TimeoutError, "memory": MemoryError, "outage": ConnectionError}.get(how, ValueError)("broken")


def reward(solution_str, how="raise", right=1.0):
    return _break(how) if is_wrong(solution_str) else right


def of_group(completions, **_):
    return [
        reward(completion[0]["content"] if isinstance(completion, list) else completion) for completion in completions
    ]


def either_sign(solution_str):
    return reward(solution_str, right=1.0 if len(solution_str) % 2 else -1.0)


def parts(solution_str):
    return {"score": 1.0, "acc": reward(solution_str), "cost": 1.0}


def always_right(**_):
    return {"score": 1.0, "acc": 1.0}


async def play(task, chat):
    return reward((await chat.generate()).text, task.row.get("how") or "raise")


async def past_the_limit(task, chat):
    while (await chat.generate()).text:
        chat.add("user", "again")
    raise ValueError("an empty reply")


async def rewriting(task, chat):
    for number in range(6):
        chat.messages[:] = [{"role": "user", "content": str(number)}]
        await chat.generate()
    return 1.0


async def guessing(task, chat):
    await chat.generate()
    return {"score": task.seed % 1000 + random.random(), "episode": task.episode_seed}


class Lottery:
    def reset(self, seed: int):
        self._prize = seed % 1000 + random.random()

    def count(self, by: int) -> int:
        return by

    def get_reward(self):
        return self._prize


class Fragile:
    def lookup(self, user: str) -> str:
        return _break(os.environ["HOW"])

    def get_reward(self):
        return 1.0
