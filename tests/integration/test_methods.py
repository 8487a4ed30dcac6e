"""Teachers, other references and verl's further methods, through the learner and through whole runs."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.commands import assert_identical
from tests.integration.test_learner import batch, build, gradients, step  # noqa: F401
from tests.task import metrics_of
from tests.tiny import tiny_model
from verl_ext.core.errors import UserError

LOSS = "distillation.distillation_loss"
SPREAD = "algorithm.filter_groups.metric=spread"


@pytest.fixture(scope="module")
def teacher(model_folder):
    """Wider than the policy, and with more padding in its head."""
    return model_folder(seed=1, hidden_size=96, vocab_size=64)


def taught_by(path, *settings):
    return "distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={path}", *settings


def distributions(model, episode, temperature):
    [sequence] = episode.sequences
    logits = model(torch.from_numpy(sequence.inputs)[None]).logits[0, sequence.predictors]
    return (logits / temperature).log_softmax(-1), torch.from_numpy(sequence.targets).long()[:, None]


@pytest.mark.parametrize("path", ["actor.ppo_max_token_len_per_gpu=30", "model.use_remove_padding=false"])
@pytest.mark.parametrize("mode", ["k1", "k3", "forward_kl_topk"])
def test_distillation_has_the_plain_gradient(build, teacher, mode, path):  # noqa: F811
    options = {"loss_mode": mode, "topk": 5, "loss_max_clamp": 1.5, "log_prob_min_clamp": -4}
    options |= {"use_policy_gradient": mode == "k1", "use_task_rewards": mode != "k1", "distillation_loss_coef": 0.5}
    settings = taught_by(teacher, path, "actor.optim.clip_grad=1e9", *(f"{LOSS}.{k}={v}" for k, v in options.items()))
    [actual], model, frozen = gradients(build(*settings), samples := batch()), tiny_model(), load(teacher)
    for episode in samples:
        (student, targets), (other, _) = distributions(model, episode, 0.7), distributions(frozen, episode, 1)
        picked = student.gather(1, targets)[:, 0]
        gap, (top, tokens) = picked - other.gather(1, targets)[:, 0], other[:, :48].topk(5)
        forward = (top.clamp(min=-4).exp() * (top.clamp(min=-4) - student.gather(1, tokens).clamp(min=-4))).sum(1)
        losses = {
            "k1": gap.detach().clamp(-1.5, 1.5) * picked,
            "k3": 0.5 * ((-gap).exp() + gap - 1).clamp(max=1.5) - episode["advantages"] * picked,
            "forward_kl_topk": 0.5 * forward.clamp(0, 1.5) - episode["advantages"] * picked,
        }
        (losses[mode].sum() / sum(other.length for other in samples)).backward()
    torch.testing.assert_close(
        actual, {name: parameter.grad for name, parameter in model.named_parameters()}, atol=2e-6, rtol=1e-3
    )


def load(path):
    return AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)


def test_the_optimal_token_baseline_gets_each_positions_squared_mass(build):  # noqa: F811
    step(build("algorithm.adv_estimator=optimal_token_baseline"), samples=(samples := batch()))
    for episode in samples:
        torch.testing.assert_close(
            episode["squared_mass"], distributions(tiny_model(), episode, 0.7)[0].exp().square().sum(1)
        )


@pytest.mark.parametrize("loss", ["kl_cov", "clip_cov", "geo_mean"])
def test_micro_batches_do_not_change_the_gradient(build, loss):  # noqa: F811
    options = {"loss_mode": loss, "kl_cov_ratio": 0.2, "clip_cov_ratio": 0.1, "clip_cov_lb": 0}
    settings = [f"actor.policy_loss.{key}={value}" for key, value in options.items()]
    whole, cut = (gradients(build(*settings, f"actor.ppo_max_token_len_per_gpu={size}")) for size in (999, 20))
    torch.testing.assert_close(whole, cut, atol=1e-6, rtol=1e-3)


def test_a_teacher_alone_needs_no_answers_lowers_the_divergence_and_resumes(lab, teacher, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("question\n" + "".join(f"say {n}\n" for n in range(40)))
    alone = f"{LOSS}.use_task_rewards=false", "reward.custom_reward_function.path=null", "rollout.n=1"
    data = f"data.train_files={rows}", "data.val_max_samples=0", "data.train_batch_size=16"
    settings = taught_by(teacher, f"{LOSS}.loss_mode=forward_kl_topk", *alone, *data, "trainer.total_training_steps=8")
    unbroken = lab.run(*settings)
    losses = [row["distillation/loss"] for row in metrics_of(unbroken)]
    assert losses[-1] < 0.9 * losses[0]
    half = lab.run(*settings, "trainer.total_training_steps=3")
    with pytest.raises(UserError, match=r"distillation\.teacher_models"):
        lab.run(*settings, *taught_by(lab.model), run_dir=half)
    assert_identical(unbroken, lab.run(*settings, run_dir=half))


def test_each_source_has_its_teacher_and_flat_groups_are_kept(lab, teacher, tmp_path):
    rows = [{"question": f"say {n}", "answer": "999999", "data_source": "ab"[n // 4 % 2]} for n in range(8)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    teachers = [
        f"distillation.teacher_models.{key}={{key:{key},model_path:{path}}}"
        for key, path in zip("ab", (lab.model, teacher), strict=True)
    ]
    data = f"data.train_files={file}", "data.shuffle=false", "data.val_max_samples=0", "actor.optim.lr=0"
    settings = "distillation.enabled=true", *teachers, *data, "reward.custom_reward_function.path=null"
    first, other = metrics_of(lab.run(*settings))
    assert first["distillation/abs_loss"] < 1e-6 < 0.1 < other["distillation/abs_loss"]
    assert other["sampling/groups_kept"] == 4 and other["actor/grad_norm"] > 0
    with pytest.raises(UserError, match="No teacher has the key 'b'"):
        lab.run(*settings, "distillation.teacher_models.b.key=c")
    with pytest.raises(UserError, match="No teacher has the key 'say 0'"):
        lab.run(*settings, "distillation.teacher_key=question")


def test_a_users_loss_sees_another_reference_the_teacher_and_the_entropy(lab, teacher, tmp_path):
    (file := tmp_path / "own.py").write_text(
        "def loss(x):\n    return -x.advantages * x.ratio, "
        "{'apart': (x.ref_log_probs - x.teacher_log_probs).abs(), 'seen': x.entropy}\n"
    )
    settings = taught_by(teacher, f"ref.model.path={teacher}", f"actor.policy_loss.loss_mode={file}:loss")
    last = metrics_of(lab.run(*settings, "model.lora_rank=2"))[-1]
    assert last["actor/apart"] == 0 and last["actor/seen"] == pytest.approx(last["actor/entropy"])


def test_remax_subtracts_the_greedy_answers_score(lab, tmp_path):
    (reward := tmp_path / "own.py").write_text("def compute_score(response_ids):\n    return sum(response_ids)\n")
    rows = f"data.val_files={lab.folder}/train.jsonl", f"reward.custom_reward_function.path={reward}"
    run_dir = lab.run("algorithm.adv_estimator=remax", *rows, "trainer.total_training_steps=1")
    greedy = {line["row"]: line["score"] for line in map(json.loads, (run_dir / "validation/0.jsonl").open())}
    lines = [line for line in map(json.loads, (run_dir / "rollouts/1.jsonl").open()) if line["kept"]]
    assert len(lines) == 16 and all(line["advantage"] == line["score"] - greedy[line["row"]] for line in lines)


def test_two_ranks_agree_with_one(lab, pair, teacher):
    methods = "algorithm.adv_estimator=optimal_token_baseline", "actor.policy_loss.loss_mode=clip_cov"
    chosen = "actor.policy_loss.clip_cov_ratio=0.05", "actor.policy_loss.clip_cov_lb=0"
    settings = taught_by(
        teacher, f"{LOSS}.loss_mode=forward_kl_topk", *methods, *chosen, "trainer.total_training_steps=1"
    )
    one = metrics_of(lab.run(*settings))[1]
    for split in (1, 2):
        two = metrics_of(pair.run(*settings, f"actor.ulysses_sequence_parallel_size={split}"))[1]
        for name in ("actor/grad_norm", "distillation/loss", "actor/pg_clipfrac"):
            assert 0 < two[name] == pytest.approx(one[name], rel=1e-4)


def test_min_p_keeps_only_the_likely_tokens(lab):
    def answers(*settings):
        run_dir = lab.run(SPREAD, "trainer.val_only=true", *settings)
        return (run_dir / "validation/0.jsonl").read_text()

    sampled = "rollout.val_kwargs.temperature=1"
    assert answers() == answers(sampled, "rollout.val_kwargs.min_p=1") != answers(sampled)
