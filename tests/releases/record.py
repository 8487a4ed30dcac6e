"""`python tests/releases/record.py COMMIT`: pack run folders that this commit writes, for `test_releases.py`.

Each run trains four steps and keeps the checkpoint of the second, as a crash would leave it.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RUNS = {
    "full": ["trainer.max_staleness=1", "algorithm.use_kl_in_reward=true", "actor_rollout_ref.ref.update_freq=2"],
    "lora": ["actor_rollout_ref.model.lora_rank=2", "actor_rollout_ref.actor.use_kl_loss=true"],
    "critic": ["algorithm.adv_estimator=gae", "data.transform.path=transform.py", "data.train_files=train.csv"],
}
# Format 1 had neither agents nor records. In each of these runs, some episodes fail.
_RECORDED = ["trainer.record_episodes=true", "reward.custom_reward_function.name=fragile", "trainer.test_freq=2"]
_AGENT = [
    *_RECORDED,
    "actor_rollout_ref.model.path=agent_model",
    "data.max_prompt_length=80",
    "data.max_response_length=120",
    "actor_rollout_ref.rollout.multi_turn.max_turn_tokens=4",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=3",
]
RECORDED_RUNS = {
    "judged": [*_RECORDED, "reward.custom_reward_function.reward_kwargs.key=${oc.env:JUDGE_KEY}"],
    "tools": [*_AGENT, "actor_rollout_ref.rollout.agent.environment=agent.py:Counter"],
    "function": [*_AGENT, "actor_rollout_ref.rollout.agent.function=agent.py:play"],
}
COMMON = [
    "actor_rollout_ref.model.path=/proc/self/cwd/model",  # an adapter records this, and it holds wherever they unpack
    "data.train_files=train.jsonl",
    "data.val_split=0.2",
    "data.train_batch_size=2",
    "data.max_prompt_length=40",
    "data.max_response_length=6",
    "actor_rollout_ref.rollout.n=3",
    "actor_rollout_ref.actor.optim.lr=1e-3",
    "actor_rollout_ref.actor.optim.lr_warmup_steps=0",
    "algorithm.filter_groups.metric=seq_reward",
    "algorithm.filter_groups.function=rules.py:keep",
    "reward.custom_reward_function.path=reward.py",
    "reward.num_workers=1",
    "trainer.total_training_steps=4",
    "trainer.save_freq=2",
]
# This run is started by `objects.py`, which passes its data and all its functions as Python objects.
OBJECTS_RUN = [
    *(setting for setting in [*COMMON, *_AGENT] if not setting.startswith(("reward.", "data.train_files"))),
    *("trainer.runtime=local", "trainer.record_episodes=false", "trainer.default_local_dir=objects"),
]
ROWS = [{"question": f"what is {n} + 1?", "answer": str(n + 1), "extra_info": {"z": n, "a": 0}} for n in range(10)]
FILES = {
    "train.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "train.csv": "question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in ROWS),
    "reward.py": """import rules

def compute_score(solution_str, **_):
    return rules.digits(solution_str) / 6

def fragile(solution_str, **_):
    if "a" in solution_str[:4] or "b" in solution_str[:4]:
        raise ValueError("cannot parse this answer")
    return 1 + len(set(solution_str)) / 6
""",
    "agent.py": """class Counter:
    def reset(self, seed: int):
        self.total = seed % 10
        return f" from {self.total}"

    def count(self, by: int) -> int:
        self.total += by
        return self.total

async def play(task, chat):
    plan = await chat.generate()
    if "c" in plan.text[:2] or "d" in plan.text[:2]:
        raise ValueError("cannot follow this plan")
    chat.messages[:] = [{"role": "user", "content": f"now {task.seed % 10}"}]
    await chat.generate()
""",
    "rules.py": "def digits(text):\n    return sum(map(str.isdigit, text))\n\n"
    "def keep(v):\n    return max(v) > min(v)\n",
    "objects.py": """import os
import verl_ext

def train(*settings, factor=2):
    key, rows = os.environ["JUDGE_KEY"], [{"question": f"what is {n} + 1?", "answer": n + 1} for n in range(10)]

    def count(by: int) -> int:
        return by + len(key) // 100

    def reward(solution_str):
        return factor * len(set(solution_str)) / len(key)

    functions = {
        "algorithm.adv_estimator": lambda rewards: rewards - rewards.median(),
        "data.transform": lambda row: row | {"question": row["question"] + key[:1]},
    }
    return verl_ext.train(*settings, functions, data=rows, reward=reward, tools=[count])
""",
    "transform.py": "def transform(row):\n    return row | {'question': row['question'] + ' '}\n",
}
MODEL = (
    "from tests.tiny import save_tiny; "
    "save_tiny('model', hidden_size=16, intermediate_size=16, head_dim=8, num_hidden_layers=1)"
)
AGENT_MODEL = MODEL.replace("tiny import save_tiny", "agents import save_agent").replace(
    "save_tiny('model'", "save_agent('agent_model'"
)
VERL_KEYS = (
    "import json, {module} as t; "
    "keys = [*t.RENAMED, *t.ONLY, *t.FOLLOWS, *t.ALWAYS, *t.WITHOUT_EFFECT, *t.COMPUTED]; "
    "json.dump([key.replace('*', 'x') for key in keys], open('verl_keys.json', 'w'))"
)


def anonymous(entry):
    if Path(entry.name).name in (".lock", "report.html", "global_step_4"):
        return None
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry


def record(commit):
    scratch = Path(tempfile.mkdtemp())
    code, work = scratch / "code", scratch / "work"
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit]))) as source:
        source.extractall(code)
    work.mkdir()
    variables = os.environ | {"PYTHONPATH": str(code), "JUDGE_KEY": "the-key-before-rotation", "USE_HUB_KERNELS": "NO"}

    def python(*arguments):
        subprocess.run([sys.executable, *arguments], cwd=work, env=variables, check=True)

    for name, text in FILES.items():
        (work / name).write_text(text)
    python("-c", MODEL)
    has_compat = (code / "verl_ext/compat/verl/keys.py").exists()
    python("-c", VERL_KEYS.format(module="verl_ext.compat.verl.keys" if has_compat else "verl_ext.config.verl_keys"))
    if has_agents := (code / "tests/agents.py").exists():
        python("-c", AGENT_MODEL)
    for name, settings in (RUNS | RECORDED_RUNS if has_agents else RUNS).items():
        arguments = [*COMMON, *settings, f"trainer.default_local_dir={name}"]
        python("-m", "recipes.dapo", *arguments)
        (work / name / "latest_checkpointed_iteration.txt").write_text("2")
        (work / f"{name}.json").write_text(json.dumps(arguments))
    if has_agents:
        python("-c", "import runpy, sys; runpy.run_path('objects.py')['train'](*sys.argv[1:])", *OBJECTS_RUN)
        (work / "objects/latest_checkpointed_iteration.txt").write_text("2")
        (work / "objects.json").write_text(json.dumps(OBJECTS_RUN))
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "w:xz") as archive:
        archive.add(work, ".", filter=anonymous)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    record(sys.argv[1])
