import json
import random
import re

import numpy as np
import pytest
from tokenizers import processors

from tests.data_files import CLEAN, TOKENIZER, loader, pairs, plan_for, prompts, verl_row
from tests.tiny import save_tiny, tiny_tokenizer
from verl_ext.core.errors import UserError
from verl_ext.data.order import Order
from verl_ext.data.sources.addition import Addition
from verl_ext.data.stream import open_data
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def numbered(count):
    return "question,answer\n" + "".join(f"q{index},{index}\n" for index in range(count))


def test_each_epoch_visits_every_row_once_in_its_own_order():
    first, second = ([Order(50, 3, True).locate(50 * epoch + at)[2] for at in range(50)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert first != [Order(50, 4, True).locate(at)[2] for at in range(50)]
    assert Order(50, 3, False).locate(53) == (1, 3, 3)


def test_a_fresh_stream_continues_mid_epoch_and_at_an_epoch_end(load):
    unbroken = load(numbered(7), shuffle=True).train
    expected = [unbroken.task(draw) for draw in range(21)]
    for cursor in (4, 7):
        resumed = load(numbered(7), shuffle=True).train
        assert [resumed.task(draw) for draw in range(cursor, 21)] == expected[cursor:]
    assert prompts(load(numbered(7), shuffle=True, seed=5).train) != expected[:7]


def test_a_reward_of_ones_own_needs_no_answer_column(load):
    reward = {"custom_reward_function": {"path": "reward.py"}}
    assert pairs(load("question\nx\n", reward=reward).train) == [("x", None)]


def test_chat_and_plain_prompts_get_one_bos(load):
    chat, base = tiny_tokenizer(), tiny_tokenizer(None)
    for tokenizer in (chat, base):
        adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
        tokenizer.backend_tokenizer.post_processor = adds_bos
    for tokenizer, use, text in [(chat, None, "<bos>user: half\nbot:"), (chat, False, "half"), (base, None, "half")]:
        prompt = load(CLEAN, tokenizer=tokenizer, apply_chat_template=use).train.task(1)
        assert (prompt.text, prompt.token_ids[0], prompt.token_ids.count(1)) == (text, 1, 1)
    with pytest.raises(UserError, match="has no chat template"):
        load(CLEAN, tokenizer=base, apply_chat_template=True)


def test_custom_template_its_kwargs_and_all_stop_ids(tmp_path, load):
    plan = plan_for({"path": save_tiny(tmp_path), "custom_chat_template": "{{ mode }} {{ messages[0].content }}"})
    tokenizer = load_tokenizer(plan.model)
    assert stop_token_ids(plan.model, tokenizer) == (0, 3)
    data = load(CLEAN, tokenizer=tokenizer, apply_chat_template_kwargs={"mode": "think"})
    assert data.train.task(1).text == "think half"
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    assert stop_token_ids(plan.model, tokenizer) == (0,)
    with pytest.raises(UserError, match=r"model\.path"):
        load_tokenizer(plan.model)


def test_overlong_prompts_are_refused_at_start_dropped_or_cut(load):
    content, options = "question,answer\nab,1\n0123456789,2\n", {"max_prompt_length": 4, "apply_chat_template": False}
    with pytest.raises(UserError, match=r"1 of 2 training prompts.*10 tokens.*line 3.*filter_overlong_prompts"):
        load(content, **options)
    data = load(content, filter_overlong_prompts=True, **options)
    assert [(prompt.draw, prompt.token_ids is None) for prompt in prompts(data.train)] == [(0, False), (1, True)]
    assert re.match("1 of 2 .* dropped", data.notes[-1])
    for side, kept in {"left": "6789", "right": "0123", "middle": "0189"}.items():
        assert load(content, truncation=side, **options).train.task(1).token_ids == TOKENIZER.encode(kept)
    with pytest.raises(UserError, match="leave nothing"):
        load(content, filter_overlong_prompts=True, max_prompt_length=4)


def test_the_start_up_check_counts_templates_and_turns(load):
    turns = [{"role": "user", "content": "a"}] * 9
    options = {"system_prompt": "s" * 30, "prompt_template": "{prompt}" * 5}
    for row in (verl_row("a" * 40), verl_row("a") | {"prompt": turns}):
        rows = [verl_row("a"), row]
        length = len(load(rows, "a.parquet", **options).train.task(1).token_ids)
        assert len(load(rows, "a.parquet", max_prompt_length=length, **options).train) == 2
        with pytest.raises(UserError, match="row 2"):
            load(rows, "a.parquet", max_prompt_length=length - 1, **options)


def test_the_split_keeps_copies_of_held_out_questions_from_training(load):
    data = load(numbered(20) + numbered(20), val_split=0.1, shuffle=True)
    assert len(data.validation) == 4
    assert not {*pairs(data.validation)} & {*pairs(data.train)}
    assert len({*pairs(data.validation), *pairs(data.train)}) == 20
    rows = [prompt.row_index for prompt in prompts(data.validation)]
    assert rows == sorted(rows)
    assert load(numbered(20)).validation is None


def test_subsets_and_the_overlap_warning(load, tmp_path):
    (tmp_path / "val.jsonl").write_text("\n".join(json.dumps(verl_row(text)) for text in ("q9", "q1", "q1", "q2")))
    data = load(numbered(20), val_files=str(tmp_path / "val.jsonl"), train_max_samples=5, val_max_samples=3)
    assert [prompt.row_index for prompt in prompts(data.train)] == [0, 1, 2, 3, 4]
    assert re.match("2 of 3 validation prompts also occur in training .*line 2", *data.warnings)
    assert max(prompt.row_index for prompt in prompts(load(numbered(20), train_max_samples=5, shuffle=True).train)) > 4


def test_addition_never_trains_on_a_validation_pair():
    files = {"train_files": "builtin://addition/train", "val_files": "builtin://addition/validation"}
    data = open_data(plan_for(**files).data, TOKENIZER)
    held_out = set()
    for text, truth in pairs(data.validation):
        a, b = map(int, re.fullmatch(r"What is (\d\d) \+ (\d\d)\?", text).groups())
        assert truth == str(a + b)
        held_out |= {text, f"What is {b} + {a}?"}
    training = Addition(files["train_files"], validation=False).table.arrow["prompt"].to_pylist()
    assert not held_out & {turns[0]["content"] for turns in training}
    assert (len(held_out), len(data.train), data.warnings) == (256, 8100 - 256, [])
    assert data.train.data_sources == {"addition"}


def test_a_transform_is_seeded_by_epoch_and_row_and_leaves_the_globals_alone(load, tmp_path):
    (tmp_path / "t.py").write_text(
        "import random, numpy, torch\n"
        "def transform(row):\n"
        "    noise = f'{random.random()} {numpy.random.rand()} {torch.rand(1).item()}'\n"
        "    return {'question': noise, 'answer': row['b'], 'data_source': 'made'}\n"
    )
    before = random.getstate(), np.random.get_state()[1].tolist()
    one, two = (load("a,b\nx,1\ny,2\n", transform={"path": str(tmp_path / "t.py")}).train for _ in range(2))
    drawn = [one.task(draw) for draw in range(4)]
    assert [two.task(draw) for draw in (3, 2, 1, 0)] == drawn[::-1]
    by_generator = zip(*(prompt.messages[0]["content"].split() for prompt in drawn), strict=True)
    assert [len(set(numbers)) for numbers in by_generator] == [4, 4, 4]
    assert one.data_sources == {"made"}
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "ZeroDivisionError"), ("pass", "returned NoneType")])
def test_a_failing_transform_names_the_row(load, tmp_path, body, message):
    (tmp_path / "t.py").write_text(f"def transform(row):\n    {body}\n")
    with pytest.raises(UserError, match=f"(?s)line 2: the transform.*{message}"):
        load(CLEAN, transform={"path": str(tmp_path / "t.py")})
