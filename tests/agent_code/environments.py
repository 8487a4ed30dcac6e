import os
import random
import time
from pathlib import Path


def _note(event):
    with Path(os.environ["AGENT_CONTROL"], "events").open("a") as file:
        file.write(f"{event}\n")


class Counter:
    def reset(self, question, seed):
        self.total, self._name = 0, os.urandom(8).hex()
        _note(f"reset {self._name}")
        return f" start {random.randrange(100)}"

    def count(self, by: int) -> int:
        """Add to the total."""
        if by == 5 and Path(os.environ["AGENT_CONTROL"], "slow").exists():
            time.sleep(1000)
        self.total += by
        return self.total

    async def get_reward(self):
        return self.total

    def close(self):
        _note(f"close {self._name}")
