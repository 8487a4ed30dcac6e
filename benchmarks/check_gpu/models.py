"""The random models that the checks run on, and the settings that they share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.plans import spell, tiny_plan
from tests.tiny import tiny_tokenizer


@dataclass(frozen=True)
class Model:
    """A model to make, as the fields of its config.json."""

    name: str
    config: dict[str, Any]
    on_cpu: dict[str, Any] = field(default_factory=dict)
    """The fields that the CPU form changes, beyond those of `_TINY`."""
    settings: tuple[str, ...] = ()
    """Further overrides for its runs."""


_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "vocab_size": 64}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
# Qwen3-0.6B. Its weights are spread widely enough that attention is far from uniform.
_QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
_QWEN3 |= {"tie_word_embeddings": True, "eos_token_id": 0, "initializer_range": 0.03}

TIMED = Model("0.6B", _QWEN3)
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
CHECKED = [
    Model("dense", _QWEN3 | {"num_hidden_layers": 4}),
    Model(
        "experts",
        _QWEN3 | _EXPERTS | {"num_hidden_layers": 2},
        on_cpu={"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        settings=("actor.router_replay.mode=R3",),
    ),
]
"""Each of these gets every check that takes a whole model."""


@dataclass(frozen=True)
class Setup:
    """What a check is given."""

    folder: Path
    device: str
    model: Model

    @property
    def config(self) -> Any:
        changes = _TINY | self.model.on_cpu if self.device == "cpu" else {}
        return AutoConfig.for_model(**self.model.config | changes)

    @property
    def length(self) -> int:
        """The tokens of a prompt, and the most of an answer."""
        return 32 if self.device == "cpu" else 256

    def path(self, name: str = "model") -> Path:
        return self.folder / self.model.name / name

    def overrides(self, *more: str) -> list[str]:
        settings = [f"model.path={self.path()}", f"trainer.device={self.device}", "trainer.runtime=local"]
        settings += ["rollout.name=torch", "rollout.dtype=bfloat16", "actor.fsdp_config.dtype=bfloat16"]
        settings += [f"data.max_prompt_length={self.length}", f"data.max_response_length={self.length}"]
        settings += ["actor.optim.lr=1e-5", "actor.ppo_max_token_len_per_gpu=8192", "reward.num_workers=0"]
        return spell([*settings, "data.train_batch_size=2", *self.model.settings, *more])

    def plan(self, *more: str) -> Any:
        return tiny_plan(self.path(), *self.overrides(*more))

    def plain_model(self, dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.path(), dtype=dtype).to(self.device)


def save_model(setup: Setup) -> Iterator[str]:
    torch.manual_seed(0)
    with torch.device(setup.device):
        model = AutoModelForCausalLM.from_config(setup.config, dtype=torch.bfloat16)
    model.save_pretrained(setup.path())
    tiny_tokenizer().save_pretrained(setup.path())
    yield f"{model.num_parameters() / 1e6:,.1f} million random parameters"
