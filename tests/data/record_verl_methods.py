"""Writes verl-methods.json: what verl computes for its further estimators and losses, in float64.

Run it where verl 0.9.1 can be imported: python tests/data/record_verl_methods.py
"""

import json
from pathlib import Path

import numpy as np
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos
from verl.workers.config import ActorConfig, PolicyLossConfig

LENGTHS, GROUPS = [5, 3, 6, 2, 4, 4, 1], [0, 0, 0, 1, 1, 1, 2]
OPTIONS = {"clip_cov_ratio": 1.0, "clip_cov_lb": 0.1, "clip_cov_ub": 1.0, "kl_cov_ratio": 0.2, "ppo_kl_coef": 0.3}
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).double()
old = -2 * torch.rand(mask.shape) - 0.1
new = old + 0.4 * torch.randn(mask.shape)
squared, weights = old.exp() ** 2 + 0.1 * torch.rand(mask.shape), 0.5 + torch.rand(mask.shape)
scores, styles = [1.0, 0.0, 0.5, 0.0, 0.0, 2.0, 1.0], [0.0, 1.0, 1.0, 0.25, 0.5, 0.5, 1.0]
baselines, index = [0.5, 0.5, 0.5, 1.0, 1.0, 1.0, 0.0], np.array(GROUPS)
rewards = torch.zeros_like(mask)
rewards[range(len(LENGTHS)), [length - 1 for length in LENGTHS]] = torch.tensor(scores)


def rows(tensor):
    return [row[:length] for row, length in zip(tensor.tolist(), LENGTHS, strict=True)]


def advantages(name, **arguments):
    estimator = core_algos.get_adv_estimator_fn(name)
    return rows(estimator(token_level_rewards=rewards.clone(), response_mask=mask, index=index, **arguments)[0])


def loss(name):
    options = {"policy_loss": PolicyLossConfig(**OPTIONS), "clip_ratio_low": 0.2, "clip_ratio_high": 0.28}
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **options)
    log_prob, given = new.clone().requires_grad_(), (torch.tensor(scores)[:, None] - 0.5) * mask
    value, _ = core_algos.get_policy_loss_fn(name)(old, log_prob, given, mask, "token-mean", config, weights)
    return {"value": value.item(), "gradient": rows(torch.autograd.grad(value, log_prob)[0])}


gdpo = {
    "config": OmegaConf.create({"gdpo_reward_keys": ["score", "style"], "gdpo_reward_weights": [1.0, 0.5]}),
    "non_tensor_batch": {"score": scores, "style": styles},
    "batch": {"prompts": mask[:, :0], "attention_mask": mask.long()},
}
token_baseline = {"old_log_probs": old, "sum_pi_squared": squared, "rollout_is_weights": weights}
by_token = {"old": old, "new": new, "squared": squared, "weights": weights}
recorded = {
    "options": OPTIONS,
    "answers": {"group": GROUPS, "score": scores, "style": styles, "baseline": baselines},
    "tokens": {name: rows(values) for name, values in by_token.items()},
    "advantages": {
        "remax": advantages("remax", reward_baselines=torch.tensor(baselines)),
        "gpg": advantages("gpg"),
        "gdpo": advantages("gdpo", **gdpo),
        "optimal_token_baseline": advantages("optimal_token_baseline", **token_baseline),
    },
    "losses": {name: loss(name) for name in ("gpg", "geo_mean", "sapo", "clip_cov", "kl_cov")},
}
Path(__file__).with_name("verl-methods.json").write_text(json.dumps(recorded) + "\n")
