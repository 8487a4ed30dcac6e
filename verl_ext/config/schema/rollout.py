"""The keys under `actor_rollout_ref.rollout`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import UNSET, Auto, Fraction, Names, PositiveFraction, Precision, Section, TopK
from verl_ext.core.sampling import DEFAULT_MASK_TOP_K, Sampling

CallFormatName = Literal[
    "auto",
    "cohere",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
    "gemma4",
    "glm",
    "gpt-oss",
    "hermes",
    "inkling",
    "kimi",
    "lfm2",
    "llama3_json",
    "minimax",
    "mistral",
    "mistral_v3",
    "muse",
    "nemotron_json",
    "olmo3",
    "pythonic",
    "qwen3_coder",
    "seed",
]


class ValSampling(Section):
    """How validation samples its answers."""

    n: PositiveInt = 1
    """Answers for each validation prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: PositiveFraction = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep this many tokens; -1 or 0 keeps all."""
    min_p: Fraction = 0.0
    """Keep the tokens that are at least this share as likely as the likeliest."""


class EngineKwargs(Section):
    """Arguments that go to an engine as they are."""

    vllm: dict[str, Any] = {}
    """Further arguments of vLLM's engine."""


class MultiTurn(Section):
    """The tools of an agent, and the limits on its turns."""

    function_tool_path: str | None = None
    """Python file, or `pkg://module`, whose public functions are tools; or only those under `@function_tool`."""
    tool_config_path: str | None = None
    """verl's YAML list of tool classes."""
    format: CallFormatName = "auto"
    """[How the model writes a call](agents.md#call-formats). Auto: as its chat template does, or else `hermes`."""
    max_assistant_turns: NonNegativeInt | None = None
    """Generations in an episode. Null or 0: no limit with tools, 256 for an episode function."""
    max_user_turns: NonNegativeInt | None = None
    """Rounds of tool results in an episode. Null or 0: no limit."""
    max_turn_tokens: Annotated[
        list[PositiveInt], BeforeValidator(lambda value: [value] if isinstance(value, int) else value or [])
    ] = []
    """Tokens that a turn may sample, or a list whose last entry serves all later turns. Empty: all that are left."""
    max_parallel_calls: PositiveInt | None = None
    """Calls that run in one turn; the model is told of the others. Null: all."""
    max_tool_response_length: PositiveInt | None = None
    """Characters of a tool's result that the model sees. Null: all."""
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    """The part of a longer result that is cut out."""


class Agent(Section):
    """The user's code or the servers that run an episode, and the limits on them."""

    function: str | None = None
    """An episode function, `async def play(task, chat)`, as `file.py:name`; or `verifiers`, for its environments.

    It may also be [an outside agent](agents.md#an-outside-agent), such as `def answer(question)`.
    """
    environment: str | None = None
    """A class whose methods are tools, or a dict of them, as `file.py:Name`. Each episode gets its own object."""
    mcp_config: str | None = None
    """A JSON file of the form `{"mcpServers": {…}}`. [Its servers'](environments.md#mcp-servers) tools are offered."""
    mcp_tools: Names = []
    """The MCP tools to offer, each as `SERVER/TOOL`, where `*` in TOOL stands for any text. Empty: all."""
    mcp_stateless: Names = []
    """The MCP servers that keep nothing between calls, so that episodes may share their processes and connections."""
    openenv_url: str | None = None
    """The address of [an OpenEnv server](environments.md#openenv), which sets each episode up and scores it."""
    nemo_gym_url: str | None = None
    """The address of [a NeMo Gym resources server](environments.md#nemo-gym), which runs the rows' tools and scores."""
    verifiers_config: dict[str, Any] = {}
    """With `function=verifiers`, [the environment's config](environments.md#verifiers), without its taskset."""
    default_agent_loop: str | None = None
    """For rows without an `agent_name`: `tool_agent` or `single_turn_agent`. Null: the former, if there are tools."""
    timeout_s: PositiveFloat = 60.0
    """Deadline for a tool's call, and for an episode function's work between two replies of the model."""
    max_retries: NonNegativeInt = 2
    """Further attempts after a missed deadline, a dead process or an outage. Then `reward.on_failure` applies."""
    max_concurrency: PositiveInt = 64
    """Tool calls that a rollout worker runs at once."""
    max_processes: PositiveInt = 256
    """Episodes of a rollout worker that have a process or a connection at once. Each does from its first call on."""
    in_process: bool = False
    """Run tools and episode functions in the rollout worker, where a debugger reaches them, with no deadline."""

    @property
    def environment_keys(self) -> list[str]:
        """The keys that name an environment, which sets each episode up and may score it. A run has at most one."""
        return [key for key in ("environment", "openenv_url", "nemo_gym_url") if getattr(self, key)]


class Rollout(Section):
    """The inference engine, and how training samples its answers."""

    name: Literal["auto", "vllm", "torch"] = "auto"
    """The engine. Auto: vLLM on GPUs, else torch."""
    n: PositiveInt = 16
    """Answers for each prompt."""
    temperature: PositiveFloat = 1.0
    """Scales the logits, in sampling and in training."""
    top_p: PositiveFraction = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep this many tokens. -1 or 0 keeps all, or 512 where `top_p` or `min_p` needs sampling masks."""
    min_p: Fraction = 0.0
    """Keep the tokens that are at least this share as likely as the likeliest."""
    replay_sampling_mask: bool | None = None
    """Have the learner [normalise over the kept tokens](algorithm.md#truncated-sampling) too.

    An unset `top_k` is then 512. Null: true, but a resume or a replay follows the run that it repeats.
    """
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    stop: Names = []
    """Strings that end an answer, or a turn. The string stays in it."""
    stop_token_ids: Annotated[list[NonNegativeInt], BeforeValidator(lambda value: value or [])] = []
    """Tokens that end an answer or a turn, besides the model's own."""
    seed: Auto[NonNegativeInt] = UNSET
    """Seed of sampling alone. Null: `trainer.seed`."""
    partial_tokens: Auto[PositiveInt] = UNSET
    """An episode's tokens in a round of partial rollouts. Null: a 16th of the longest answer, and at least 16."""
    partial_groups: Auto[PositiveInt] = UNSET
    """The groups that partial rollouts generate at once. Null: `data.train_batch_size`, or enough for 32 answers."""
    val_kwargs: ValSampling = ValSampling()
    dtype: Precision = "auto"
    """The engine's precision. Auto: bfloat16 on GPUs, float32 on CPU, and on a resume the checkpoint's."""
    num_workers: Auto[PositiveInt] = UNSET
    """Engine replicas. Null: as many as the GPUs hold, 1 on CPU."""
    tensor_model_parallel_size: PositiveInt = 1
    """GPUs over which vLLM splits each layer."""
    data_parallel_size: PositiveInt = 1
    """vLLM's data-parallel ranks in one replica, which then takes this times `tensor_model_parallel_size` GPUs."""
    expert_parallel_size: PositiveInt = 1
    """1, or all the GPUs of a replica: vLLM then gives each of them whole experts."""
    quantization: str | None = None
    """vLLM quantises the weights that it is sent, as with `fp8`."""
    nnodes: NonNegativeInt = 0
    """Nodes of a pool for rollout alone; 0 colocates it with the learners."""
    n_gpus_per_node: PositiveInt | None = None
    """GPUs on each node of that pool. Null: as `trainer.n_gpus_per_node`."""
    max_num_seqs: Auto[PositiveInt] = UNSET
    """Answers that a replica, or each of its data-parallel ranks, generates at once.

    Null: 96 on CPU and 256 on GPUs, but vLLM takes 1,024 on an H100 or larger, unless the model has recurrent layers.
    """
    max_num_batched_tokens: PositiveInt = 8192
    """Tokens in one forward pass of the engine."""
    limit_images: PositiveInt | None = None
    """The most images in a prompt or an agent's context. A row with more is refused. Null: as many as fit."""
    kv_cache_gib: PositiveFloat = 2.0
    """Size of the KV cache of the torch engine, and of vLLM on CPU."""
    gpu_memory_utilization: PositiveFraction = 0.5
    """Share of a GPU's memory that vLLM takes."""
    enable_chunked_prefill: bool = True
    """vLLM's option."""
    enable_prefix_caching: bool = True
    """Compute and store a shared prefix once."""
    enforce_eager: bool = False
    """Turn vLLM's CUDA graphs off."""
    free_cache_engine: bool = True
    """While an engine waits for the update, a colocated vLLM sleeps (GPUs) and the torch engine frees its memory."""
    weight_bucket_mib: PositiveInt = 256
    """Weights travel and are exported in pieces of this size, or of one tensor if larger."""
    engine_kwargs: EngineKwargs = EngineKwargs()
    multi_turn: MultiTurn = MultiTurn()
    agent: Agent = Agent()

    @property
    def kv_cache_bytes(self) -> int:
        return int(self.kv_cache_gib * 2**30)

    @property
    def truncates(self) -> bool:
        """True if training's sampling leaves some tokens of the vocabulary out."""
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0

    @property
    def records_masks(self) -> bool:
        """True if the engine records which tokens it kept, for the learner to normalise over the same ones."""
        return self.truncates and self.replay_sampling_mask is not False

    @property
    def truncates_without_masks(self) -> bool:
        """True if the engine normalises its log-probs over fewer tokens than the learner does."""
        return self.truncates and not self.records_masks

    def training_sampling(self, max_tokens: int) -> Sampling:
        """Return how training samples. With sampling masks, that always includes a `top_k`."""
        sampling = _sampling(self, max_tokens)
        if not self.records_masks:
            return sampling
        return replace(sampling, records_mask=True, top_k=self.top_k if self.top_k > 0 else DEFAULT_MASK_TOP_K)

    def validation_sampling(self, max_tokens: int) -> Sampling:
        return _sampling(self.val_kwargs, max_tokens)

    @property
    def has_tool_servers(self) -> bool:
        return bool(self.agent.mcp_config or self.agent.openenv_url or self.agent.nemo_gym_url)

    @property
    def has_tools(self) -> bool:
        in_python = self.multi_turn.function_tool_path or self.multi_turn.tool_config_path or self.agent.environment
        return bool(in_python) or self.has_tool_servers

    @property
    def has_agent(self) -> bool:
        return self.has_tools or bool(self.agent.function)


def _sampling(section: Rollout | ValSampling, max_tokens: int) -> Sampling:
    return Sampling(max_tokens=max_tokens, **section.model_dump(include={"temperature", "top_p", "top_k", "min_p"}))
