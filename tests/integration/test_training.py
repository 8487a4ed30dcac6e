"""Whole runs of a tiny model, mostly in the local runtime."""

import json
from itertools import product

import pytest
from transformers import AutoModelForCausalLM

from tests.task import metrics_of
from verl_ext.checkpoint.names import checkpoints
from verl_ext.core.errors import RewardFailures, SamplingExhausted, UserError, WorkerLost

REWARD_NAME = "reward.custom_reward_function.name"
FILTER = "algorithm.filter_groups"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def warnings_of(run_dir):
    return (run_dir / "warnings.jsonl").read_text()


def test_a_run_leaves_its_metrics_dumps_report_timeline_and_model(ray_lab):
    run = ray_lab.run("rollout.temperature=0.7", "trainer.total_training_steps=3", "trainer.profile_steps=[2]")
    first, *steps = metrics_of(run)
    assert [row["step"] for row in steps] == [1, 2, 3]
    assert "val-core/default/acc/mean@1" in first.keys() & steps[-1].keys()
    cursor = 0
    for row in steps:
        assert row["rollout/log_prob_gap_max"] < 1e-3 and row["queue/live_keys"] == 0 and "timing_s/ref" not in row
        dump = lines(run / "rollouts" / f"{row['step']}.jsonl")
        examined = range(cursor, cursor := cursor + row["sampling/prompts_examined"])
        assert [line["draw"] for line in dump] == [draw for draw in examined for _ in range(4)]
        assert sum(line["kept"] for line in dump) == 16 and dump[-1]["kept"]
        assert all((line["advantage"] is not None) == line["kept"] for line in dump)
        assert len({line["response"] for line in dump[:4]}) > 1  # siblings have seeds of their own
    events = json.loads((run / "profile" / "step_2.json").read_text())["traceEvents"]
    assert {"step", "generate", "reward", "backward", "queue put"} <= {event["name"] for event in events}
    assert len({event["pid"] for event in events}) == 3 and (run / "report.html").exists()
    assert AutoModelForCausalLM.from_pretrained(run / "global_step_3/actor/huggingface").config.model_type == "llama"


@pytest.mark.parametrize(("in_reward", "in_loss", "filtering"), list(product([False, True], repeat=3)))
def test_every_mix_of_kl_and_filtering_runs(lab, in_reward, in_loss, filtering):
    mix = f"algorithm.use_kl_in_reward={in_reward}", f"actor.use_kl_loss={in_loss}", f"{FILTER}.enable={filtering}"
    last = metrics_of(lab.run(*mix, "data.val_files=[]", "data.val_split=0"))[-1]
    assert ("timing_s/ref" in last) == (in_reward or in_loss)
    assert bool(last.get("actor/reward_kl_penalty")) == in_reward and bool(last.get("actor/kl_loss")) == in_loss
    assert (last["critic/rewards/mean"] != pytest.approx(last["critic/score/mean"], abs=1e-12)) == in_reward
    assert filtering or last["sampling/prompts_examined"] == 4


def test_filtering_on_the_reward_after_kl_scores_groups_first_and_reuses_that(lab, ray_lab):
    settings = "algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.kl_coef=0.5"
    early = metrics_of(ray_lab.run(*settings, f"{FILTER}.metric=seq_final_reward"))[-1]
    late = metrics_of(lab.run(*settings, f"{FILTER}.metric=seq_reward"))[-1]
    assert "timing_s/ref" not in early and "timing_s/old_log_prob" not in early
    assert early["critic/rewards/mean"] == pytest.approx(late["critic/rewards/mean"], abs=1e-4)


CAPPED = f"{FILTER}.max_num_gen_batches=1", "trainer.total_training_steps=8", "actor.optim.lr_warmup_steps=8"


def test_stop_saves_the_finished_steps_and_the_cap_may_change_on_resume(lab):
    run = lab.new_folder()
    with pytest.raises(SamplingExhausted, match=r"all wrong, \d+ all right. Try") as stop:
        lab.run(*CAPPED, run_dir=run)
    assert stop.value.exit_status == 3 and list(checkpoints(run)) == [metrics_of(run)[-1]["step"]]
    lab.run(*CAPPED, f"{FILTER}.on_exhausted=train_partial", run_dir=run)
    steps = metrics_of(run)[1:]
    assert len(steps) == 8 and 0 < min(row["sampling/groups_kept"] for row in steps) < 4


def test_skips_move_neither_the_step_nor_the_schedule(lab):
    steps = metrics_of(
        lab.run(*CAPPED, "data.gen_batch_size=5", "trainer.total_training_steps=4", f"{FILTER}.on_exhausted=skip")
    )[1:]
    assert sum(row["sampling/skips"] for row in steps) > 0 and {row["sampling/groups_kept"] for row in steps} == {4}
    assert [row["actor/lr"] for row in steps] == pytest.approx([1e-3 * step / 8 for step in (1, 2, 3, 4)])


def test_a_run_by_epochs_ends_with_the_data_and_saves_and_validates_its_last_update(lab):
    run = lab.run("trainer.total_training_steps=null", "trainer.total_epochs=2")
    rows = metrics_of(run)
    assert 12 < sum(row["sampling/prompts_examined"] for row in rows[1:]) <= 24 and rows[-1]["training/epoch"] == 1
    assert "val-core/default/acc/mean@1" in rows[-1]
    assert (run / f"global_step_{rows[-1]['step']}/actor/huggingface").exists()


def test_every_checkpoint_holds_a_model_only_if_save_contents_asks(lab, unbroken):
    run = lab.run("trainer.save_freq=1", "actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]")
    export = "global_step_1/actor/huggingface/model.safetensors"
    assert (run / export).exists() and not (unbroken / export).exists()


def test_overlong_prompts_keep_their_draw_numbers(lab):
    settings = "data.max_prompt_length=26", "data.filter_overlong_prompts=true", "data.val_files=[]", "data.val_split=0"
    run = lab.run(*settings, "data.shuffle=false", f"{FILTER}.enable=false", "trainer.total_training_steps=3")
    assert metrics_of(run)[-1]["sampling/prompts_dropped"] == 2
    assert sorted({line["draw"] for line in lines(run / "rollouts/3.jsonl")}) == [8, 9, 12, 13]


def test_a_reward_that_sometimes_raises_or_hangs_is_reported_and_survived(lab):
    settings = (
        f"{REWARD_NAME}=sometimes_broken",
        "reward.num_workers=1",
        "reward.timeout_s=0.5",
        f"{FILTER}.enable=false",
    )
    run = lab.run(
        *settings, "data.train_batch_size=12", "trainer.total_training_steps=1", "data.val_files=[]", "data.val_split=0"
    )
    [row] = metrics_of(run)
    assert row["reward/failures"] > 0 and row["reward/timeouts"] > 0 and row["training/inexact"] == 1
    assert "cannot parse this answer" in warnings_of(run) and "Traceback" in warnings_of(run)
    assert warnings_of(run).count("take any text") == 1
    dump = lines(run / "rollouts/1.jsonl")
    for failed in (line for line in dump if "error" in line["extras"]):
        assert failed["score"] == min(0, *(line["score"] for line in dump if line["draw"] == failed["draw"]))


def test_a_reward_that_mostly_raises_stops_the_run_with_its_traceback(lab):
    with pytest.raises(RewardFailures, match="cannot parse this answer"):
        lab.run(f"{REWARD_NAME}=mostly_broken", "trainer.val_before_train=false")


def test_an_ordinary_exception_in_a_worker_is_shown_with_its_traceback(ray_lab, tmp_path):
    (script := tmp_path / "own.py").write_text("def advantage(rewards):\n    return {}['the cause']\n")
    with pytest.raises(WorkerLost, match=r"(?s)Learner rank 0 failed.*own.py.*KeyError: 'the cause'"):
        ray_lab.run(f"algorithm.adv_estimator={script}:advantage", leaves_keys=True)


def test_copies_of_a_validation_question_are_pooled(lab, tmp_path):
    (copies := tmp_path / "copies.jsonl").write_text((lab.folder / "val.jsonl").read_text() * 4)
    first = metrics_of(lab.run(f"data.val_files={copies}", "rollout.val_kwargs.temperature=1"))[0]
    assert first["val-core/default/acc/mean@4"] == pytest.approx(first["val-core/default/acc/mean@1"])
    assert first["val-aux/default/reward/best@4/mean"] > first["val-aux/default/reward/mean@1"]


def test_a_metric_that_the_reward_lacks_is_refused_before_any_worker(lab):
    with pytest.raises(UserError, match="choose from: "):
        lab.run(f"{FILTER}.metric=f1")


def test_sequences_longer_than_the_models_context_are_refused(lab):
    with pytest.raises(UserError, match="2040 tokens, but the model has 1024 positions"):
        lab.run("data.max_response_length=2000")


USER_FUNCTIONS = """
def advantage(rewards):
    return (rewards == rewards.max()).double()

def loss(inputs):
    return -inputs.advantages * inputs.log_probs, {"own": inputs.ratio}

def keep(values):
    return sum(values) == 1
"""


def test_a_users_own_estimator_loss_and_filter(lab, tmp_path):
    (script := tmp_path / "own.py").write_text(USER_FUNCTIONS)
    names = (
        f"algorithm.adv_estimator={script}:advantage",
        f"actor.policy_loss.loss_mode={script}:loss",
        f"{FILTER}.function={script}:keep",
    )
    run = lab.run(*names)
    kept = [line for line in lines(run / "rollouts/2.jsonl") if line["kept"]]
    assert sum(line["extras"]["acc"] for line in kept) == sum(line["advantage"] for line in kept) == 4
    assert metrics_of(run)[-1]["actor/own"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm.adv_estimator=gae", "critic.optim.lr=1e-3", "trainer.critic_warmup=2"),
        ("actor.policy_loss.loss_mode=gspo", "actor.ppo_mini_batch_size=4", "actor.loss_agg_mode=seq-mean-token-mean"),
        ("model.lora_rank=8", "actor.optim.lr=1e-2"),
        ("trainer.max_staleness=1",),
        ("trainer.max_staleness=2", "trainer.schedule=free"),
    ],
    ids=["ppo", "gspo", "lora", "fixed_lag", "free"],
)
def test_the_reward_rises(lab, settings):
    common = (
        "actor.optim.lr=3e-3",
        "data.train_batch_size=8",
        f"{FILTER}.enable=false",
        "trainer.total_training_steps=14",
    )
    steps = metrics_of(
        lab.run(*common, "reward.reward_kwargs.overlong_buffer_cfg.enable=false", "trainer.dump_prompts=0", *settings)
    )[1:]
    assert steps[-1]["sampling/score_mean"] > steps[0]["sampling/score_mean"] + 0.25
    lag = next((int(setting[-1]) for setting in settings if "staleness" in setting), 0)
    assert max(row["training/off_policy/trajectory_staleness/max"] for row in steps) <= lag
    assert ("rollout_corr/rollout_is_mean" in steps[-1]) == (lag > 0)
    assert lag or max(row["rollout/log_prob_gap_max"] for row in steps) < 1e-3


def test_under_the_free_schedule_answers_go_on_across_weight_updates(ray_lab):
    long = (
        "data.max_response_length=150",
        "rollout.ignore_eos=true",
        "rollout.max_num_seqs=4",
        f"{FILTER}.enable=false",
    )
    steps = metrics_of(
        ray_lab.run(
            *long,
            "trainer.max_staleness=2",
            "trainer.schedule=free",
            "trainer.total_training_steps=3",
            "actor.optim.lr=0",
            "trainer.val_before_train=false",
        )
    )
    assert max(row["training/off_policy/trajectory_spans/max"] for row in steps) > 1
    assert all(row["response_length/min"] == 150 and row["rollout/log_prob_gap_max"] < 1e-3 for row in steps)
