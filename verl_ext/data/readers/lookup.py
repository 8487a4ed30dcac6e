"""The tool example's data, generated on the spot: whose code to look up, and that code."""

import pyarrow as pa

from verl_ext.core.seeding import derive_seed
from verl_ext.data.table import Table

NAMES = ("builtin://lookup/train", "builtin://lookup/validation")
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


def lookup_table(name: str) -> Table:
    shuffled = sorted(USERS, key=lambda user: derive_seed("lookup", user))
    users = shuffled[:HELD_OUT] if name.endswith("validation") else shuffled[HELD_OUT:]
    prompts = [[*_EXAMPLE, ("user", f"Tell me {user}'s code.")] for user in users]
    codes = [str(100 + derive_seed("code", user) % 900) for user in users]
    columns = {
        "prompt": [[{"role": role, "content": content} for role, content in prompt] for prompt in prompts],
        "data_source": ["lookup"] * len(users),
        "reward_model": [{"ground_truth": code} for code in codes],
        "extra_info": [{"user": user, "code": code} for user, code in zip(users, codes, strict=True)],
    }
    return Table(name, pa.table(columns))
