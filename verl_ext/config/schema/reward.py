"""The keys under `reward`."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import UNSET, Auto, Names, Precision, Section
from verl_ext.sandbox.base import Limits
from verl_ext.sandbox.choice import SandboxChoice


class RewardFunction(Section):
    """`reward.custom_reward_function`, or one entry of `reward.functions`."""

    path: str | None = None
    """Python file, or `pkg://module`. Null: the built-in scorer of each row's data source."""
    name: str = "compute_score"
    """Name of the function."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""
    weight: float = 1.0
    """Its weight in the score."""
    data_sources: Names = []
    """The sources that it scores; `*` stands for any text. Empty: all."""
    takes: Literal["auto", "answer", "trl_group", "verl_batch"] = "auto"
    """One answer, or a whole group in TRL's or verl's way. Auto: as its arguments' names suggest."""


class RewardModelServing(Section):
    """`reward.reward_model.rollout`: how the reward model runs."""

    dtype: Precision = "auto"
    """Auto: bfloat16 on GPUs, float32 on CPU."""
    max_model_len: PositiveInt | None = None
    """A longer conversation loses its beginning. Null: the model's own limit."""
    max_num_seqs: PositiveInt = 1024
    """Answers in one pass. A deterministic run scores each alone."""
    max_num_batched_tokens: PositiveInt = 8192
    """Tokens in one pass, with padding."""
    free_cache_engine: bool = True
    """On the learners' GPUs, it waits out each update in host memory."""


class RewardModel(Section):
    """`reward.reward_model`: a classifier that scores answers."""

    enable: bool = False
    """Score with a Hugging Face sequence-classification model."""
    model_path: str | None = None
    """Its hub name or folder."""
    weight: float = 1.0
    """Its weight in the score."""
    enable_resource_pool: bool = False
    """Give it GPUs of its own, with a copy on each. Otherwise each rollout worker has a copy."""
    nnodes: NonNegativeInt = 0
    """Nodes of that pool; at least one is taken."""
    n_gpus_per_node: PositiveInt | None = None
    """GPUs on each. Null: as `trainer.n_gpus_per_node`."""
    rollout: RewardModelServing = RewardModelServing()


class OverlongBuffer(Section):
    """`reward.reward_kwargs.overlong_buffer_cfg`: DAPO's overlong shaping."""

    enable: bool = False
    """Penalise answers that come near the length limit."""
    len: NonNegativeInt = 0
    """Tokens before the limit at which the penalty starts. Null: a fifth of the limit, 4,096 at most."""
    penalty_factor: NonNegativeFloat = 1.0
    """The penalty at the limit."""
    log: bool = False
    """Add the extras `overlong_reward` and `overlong`."""


class RewardKwargs(Section):
    """`reward.reward_kwargs`: overlong shaping and its length limit."""

    overlong_buffer_cfg: OverlongBuffer = OverlongBuffer()
    max_resp_len: Auto[PositiveInt] = UNSET
    """The limit of overlong shaping. Null: `data.max_response_length`."""


class SandboxSettings(Section):
    """`reward.sandbox`: where a model's code runs, and what each run of it may use."""

    backend: Literal["auto", "bubblewrap", "landlock"] = "auto"
    """The local sandbox. Auto: the first of the two that works."""
    timeout_s: PositiveFloat = 10.0
    """Time for one run: a row's asserts together, or one input. Waiting for a core is not counted."""
    memory_limit_mb: PositiveInt = 1024
    """Its memory. verl's `reward.sandbox_fusion.memory_limit_mb` is the same key."""
    max_processes: Annotated[int, Field(ge=2)] = 64
    """Processes and threads that it may start, in all. Running asserts takes one."""
    max_output_mb: PositiveInt = 16
    """The size of what it prints, and that of its files."""
    packages: Names = []
    """Installed packages that it may import, besides NumPy, SciPy, SymPy, pandas and sortedcontainers."""


class SandboxFusion(Section):
    """`reward.sandbox_fusion`: a service that runs the code, in place of the local sandbox."""

    url: str | None = None
    """Its address, as in `http://host:8080/run_code`."""
    max_concurrent: PositiveInt = 64
    """Requests at once, shared out among the scoring processes; each gets at least one."""


class Reward(Section):
    """`reward`: what scores an answer, and how scoring runs."""

    custom_reward_function: RewardFunction = RewardFunction()
    functions: dict[str, RewardFunction] = {}
    """Several rewards by name, each with the keys of `custom_reward_function`; logged apart."""
    reward_model: RewardModel = RewardModel()
    reward_kwargs: RewardKwargs = RewardKwargs()
    solution_str: Literal["last_turn", "whole_response"] = "last_turn"
    """What that argument holds after several turns. The whole response includes tools' results, as in verl."""
    sandbox: SandboxSettings = SandboxSettings()
    sandbox_fusion: SandboxFusion = SandboxFusion()
    num_workers: Auto[NonNegativeInt] = UNSET
    """Scoring processes, shared out among the rollout workers; 0 scores in those. Null: 8 on GPUs, 2 on CPU."""
    timeout_s: PositiveFloat = 60.0
    """Deadline for scoring one answer, or one group if a reward takes groups."""
    max_retries: NonNegativeInt = 5
    """Further attempts after an outage, such as a judge's HTTP 429, with pauses that double from half a second."""
    max_concurrency: PositiveInt | None = None
    """Answers, or groups, that are being scored at once, shared out among the rollout workers. Null: no cap."""
    on_failure: Literal["auto", "worst_score", "leave_out"] = "auto"
    """A failed episode scores the lower of 0 and its worst sibling, or is left out. Auto: only after an outage."""

    @property
    def requests_per_process(self) -> int:
        """How many requests to Sandbox Fusion one scoring process may have in flight."""
        return max(self.sandbox_fusion.max_concurrent // self.num_workers, 1) if self.num_workers else 1

    @property
    def sandbox_choice(self) -> SandboxChoice:
        keys = self.sandbox
        limits = Limits(**keys.model_dump(exclude={"backend", "packages"}))
        url = self.sandbox_fusion.url
        return SandboxChoice(limits=limits, backend=keys.backend, packages=tuple(keys.packages), url=url)
