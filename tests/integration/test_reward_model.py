"""A sequence-classification model as the reward."""

import asyncio
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.plans import tiny_plan
from tests.tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer
from tests.unit.test_images_in_results import REQUEST
from tests.unit.test_reward_runner import PROMPT
from verl_ext.core.errors import UserError
from verl_ext.rewards.model_worker import RewardModelWorker
from verl_ext.rewards.scorer import Scorer

KEY = "reward.reward_model"
ANSWERS = ["42", "it is 42 and no more", "", "4" * 60, "no"] * 4


def save_judge(folder, config=None, template=True):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(config or tiny_model(num_labels=1).config).eval()
    model.save_pretrained(folder)
    (tiny_tokenizer() if template else tiny_tokenizer(None)).save_pretrained(folder)
    return model


def conversation(answer):
    return [{"role": "user", "content": PROMPT.text}, {"role": "assistant", "content": answer}]


def judged_by(folder):
    return f"{KEY}.enable=true", f"{KEY}.model_path={folder}"


def scores(folder, *settings):
    """Of all the answers at once, and the passes that they took."""

    async def serve():
        await worker.load(tiny_plan("none", *judged_by(folder), *settings).reward_model)
        return await asyncio.gather(*(worker.score(conversation(answer)) for answer in ANSWERS))

    worker = RewardModelWorker(threads=1)
    return asyncio.run(serve()), worker.passes


def alone(model, text):
    return model(**tiny_tokenizer()(text, return_tensors="pt")).logits.item()


@pytest.mark.parametrize("padding", [0, None])
def test_a_batch_gives_the_scores_of_each_conversation_alone(tmp_path, padding):
    model = save_judge(tmp_path, tiny_model(num_labels=1, pad_token_id=padding).config)
    expected = [alone(model, f"<bos>user: {PROMPT.text}\nassistant: {answer}\n") for answer in ANSWERS]
    assert scores(tmp_path) == (pytest.approx(expected, abs=1e-6), len(ANSWERS))
    for setting, passes in {"max_num_seqs=99": 1, "max_num_seqs=8": 3, "max_num_batched_tokens=500": 3}.items():
        batched = scores(tmp_path, "trainer.deterministic=false", f"{KEY}.rollout.{setting}")
        assert batched == (pytest.approx(expected, abs=1e-5), passes)
    rounded, _ = scores(tmp_path, f"{KEY}.rollout.dtype=bfloat16")
    assert rounded == pytest.approx(expected, abs=0.05) and rounded != pytest.approx(expected, abs=1e-5)
    assert scores(tmp_path, f"{KEY}.rollout.max_model_len=3")[0][0] == pytest.approx(alone(model, "42\n"), abs=1e-6)


def test_an_encoder_with_two_labels_is_batched_too(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_judge(tmp_path, AutoConfig.for_model("bert", vocab_size=VOCAB_SIZE, initializer_range=0.3, **sizes), False)
    expected, _ = scores(tmp_path)
    assert len(set(expected)) == 5
    assert scores(tmp_path, "trainer.deterministic=false") == (pytest.approx(expected, abs=1e-5), 1)


def test_answers_wait_while_the_learner_has_the_device(tmp_path):
    async def scenario():
        await worker.load(tiny_plan("none", *judged_by(tmp_path)).reward_model.replace(sleeps=True))
        await worker.sleep()
        given_up, kept = (asyncio.create_task(worker.score(conversation(answer))) for answer in ANSWERS[:2])
        assert not (await asyncio.wait([given_up, kept], timeout=0.1))[0]
        given_up.cancel()
        await worker.wake()
        return await kept

    save_judge(tmp_path)
    worker = RewardModelWorker(threads=1)
    assert asyncio.run(scenario()) == scores(tmp_path)[0][1]


def test_a_run_adds_its_weighted_score_and_refuses_a_model_without_a_head(lab, tmp_path):
    model = save_judge(tmp_path)
    run = lab.run(*judged_by(tmp_path), f"{KEY}.weight=2")
    for line in map(json.loads, (run / "rollouts/2.jsonl").read_text().splitlines()):
        extras, question = line["extras"], line["prompt"].removeprefix("<bos>").removesuffix("bot:")
        assert extras["reward_model/score"] == pytest.approx(
            alone(model, f"<bos>{question}assistant: {line['response']}\n"), abs=1e-5
        )
        assert extras["score"] == pytest.approx(extras["custom/score"] + 2 * extras["reward_model/score"])
    with pytest.raises(UserError, match="would be random"):
        lab.run(*judged_by(lab.model))


def test_it_reads_a_word_for_each_image_and_the_run_says_so(tmp_path, caplog):
    async def scenario():
        await worker.load(settings.model)
        await scorer.start()
        rewards = [await scorer.score(REQUEST) for _ in range(2)]
        await scorer.close()
        return rewards[1].score

    model, worker = save_judge(tmp_path), RewardModelWorker(threads=1)
    scorer = Scorer(settings := tiny_plan("none", *judged_by(tmp_path), "reward.num_workers=0").reward, [worker])
    expected = alone(model, "<bos>user: [image]What?\nassistant: a\ntool: b[image]\n")
    assert asyncio.run(scenario()) == pytest.approx(expected, abs=1e-6)
    assert caplog.text.count("The reward model reads only text") == 1
