"""The generator of the tool example's tasks."""

from typing import Any

from verl_ext.core.seeding import derive_seed
from verl_ext.data.sources.base import TaskSource

HELD_OUT = 64
USERS = """
    Aaron Adam Alan Alex Alice Amir Amy Andrea Anna Anton Ben Beth Bill Bob Brian Bruno Carl Carla Carlos Chen Chloe
    Chris Clara Dan David Diana Diego Dora Ed Elena Eli Ella Emily Emma Eric Eva Fatima Felix Fiona Frank Fred Gary
    George Gina Grace Greg Hana Hannah Harry Hassan Helen Henry Hugo Ian Ida Igor Irene Iris Isaac Ivan Jack Jacob James
    Jane Jean Jill Jim Joan John Jorge Jose Julia Karen Kate Keith Ken Kevin Kim Lara Laura Leah Lee Lena Leo Liam Lily
    Linda Lisa Louis Lucas Lucy Luis Luke Maria Mario Mark Martin Mary Max Maya Mei Mia Mike Molly Nadia Nancy Nick Nina
    Noah Nora Olga Oliver Olivia Omar Oscar Otto Pablo Paul Paula Pedro Peter Priya Rachel Raj Ravi Rita Robert Rosa Roy
    Ruth Ryan Sam Sara Scott Sean Simon Sofia Stella Steve Susan Tara Ted Tina Tony Vera Victor Walter Wendy Yuki Zoe
""".split()  # noqa: SIM905

# SmolLM2's chat template knows nothing of tools, so an example in earlier turns shows the model how to call one.
_EXAMPLE = (
    ("system", "Use the lookup tool to find a code, then reply with the code."),
    ("user", "What is the code of Tom?"),
    ("assistant", '<tool_call>{"name": "lookup", "arguments": {"user": "Tom"}}</tool_call>'),
    ("tool", "481"),
    ("assistant", "481"),
)


class Lookup(TaskSource):
    """Requests for a user's code, which the model can learn only by calling the `lookup` tool."""

    def __init__(self, name: str, validation: bool) -> None:
        super().__init__(name)
        shuffled = sorted(USERS, key=lambda user: derive_seed("lookup", user))
        self._users = shuffled[:HELD_OUT] if validation else shuffled[HELD_OUT:]

    def __len__(self) -> int:
        return len(self._users)

    def row(self, index: int) -> dict[str, Any]:
        user = self._users[index]
        code = str(100 + derive_seed("code", user) % 900)
        turns = [*_EXAMPLE, ("user", f"Tell me {user}'s code.")]
        return {
            "prompt": [{"role": role, "content": content} for role, content in turns],
            "data_source": "lookup",
            "reward_model": {"ground_truth": code},
            "extra_info": {"user": user, "code": code},
        }
