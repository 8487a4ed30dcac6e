"""Text that cannot fit is not tokenised whole, and the tokens that are kept are those of the whole."""

import asyncio
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.agents import TEMPLATE, TOOLS
from tests.data_files import chat, loader
from tests.integration.test_conversations import QUESTION, Scripted
from tests.integration.test_reward_model import judged_by, save_judge
from tests.plans import tiny_plan
from tests.tiny import tiny_tokenizer
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.data.long_text import WindowedTokenizer
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.rewards.model import RewardModel

WORDS = ["the", "sum", "of", "12", "and", "345", "is", "what?", "café", "中文", "abab", "\n"]
UNITS = ["x", " ", "\n", "ab", "=-", "1", "1234567890", "中", "q", "\u200b", "the "]
SPLIT = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"
HUGE = 2**21


def prose(size, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=size // 3))[:size]


def trained(kind):
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "<bos>", "<eos>"], "show_progress": False}
    if kind == "bytes":  # digits in threes, long tokens, and a token that swallows space
        core, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        steps = [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif kind == "unsplit":  # the whole text is one word, and some characters are dropped
        core, trainer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), trainers.BpeTrainer(**options)
        core.normalizer, core.pre_tokenizer = normalizers.Replace("\u200b", ""), pre_tokenizers.Metaspace(split=False)
    elif kind == "unigram":
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        core.pre_tokenizer = pre_tokenizers.Metaspace()
    else:  # space is dropped, and a long word is one unknown token
        core, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.train_from_iterator([*(prose(40, seed) for seed in range(20)), *(unit * 32 for unit in UNITS)], trainer)
    core.post_processor = processors.TemplateProcessing("<bos> $A <eos>", special_tokens=[("<bos>", 1), ("<eos>", 2)])
    if kind == "bytes":
        core.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True), "q" * 300])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>")


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that reach any tokenizer."""
    lengths, encode = [], PreTrainedTokenizerFast._encode_plus

    def counting(tokenizer, text, text_pair=None, **options):
        lengths.append(len(text) + len(text_pair or ""))
        return encode(tokenizer, text, text_pair, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", counting)
    return lengths


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram", "wordpiece"])
def test_windows_give_the_tokens_of_the_whole_text(kind):
    windows, lots = WindowedTokenizer(trained(kind)), random.Random(0)
    texts = [(unit * 20_000)[: 20_000 + lots.randrange(99)] for unit in UNITS]
    texts += [prose(20_000), "".join(lots.choices("0123456789", k=20_000))]
    texts += [lots.choice(texts) + lots.choice(["", "<mask>", " the end"]) + lots.choice(texts) for _ in range(6)]
    for text in [*texts, f"a{' ' * 60_000}<mask>", f"a<mask>{' ' * 60_000}b"]:
        count, specials = lots.choice([1, 9, 200]), lots.random() < 0.5
        whole = windows.whole(text, specials)
        assert windows.first(text, count, specials) == whole[:count]
        assert windows.last(text, count, specials) == whole[-count:]
        tokens = windows.encode_unless_far_over(text, count, specials)
        assert tokens == whole or (tokens is None and len(whole) > count)


@pytest.mark.parametrize("text", [prose(HUGE), "x" * HUGE, " " * HUGE + "x"], ids=["prose", "run", "space"])
def test_a_huge_row_is_refused_dropped_or_cut_by_its_ends(tmp_path, tokenised, text):
    def task(**options):
        tokenised.clear()
        rows = [{"prompt": "the sum", "answer": "1"}, {"prompt": text, "answer": "1"}]
        return loader(tmp_path)(rows, "a.jsonl", tokenizer=tokenizer, max_prompt_length=50, **options).train.task(1)

    tokenizer = trained("bytes")
    whole = tokenizer.encode(text)
    with pytest.raises(UserError, match=r"the longest found has 2,097,15. characters .*line 2"):
        task()
    assert 0 < sum(tokenised) < HUGE / 4
    assert task(filter_overlong_prompts=True).token_ids is None and sum(tokenised) < HUGE / 4
    for side, kept in {"left": whole[-50:], "right": whole[:50], "middle": whole[:25] + whole[-25:]}.items():
        tokens = task(truncation=side).token_ids
        assert tokens == kept and sum(tokenised) < HUGE / 3


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_huge_message_ends_an_episode_by_length(agent_model, tokenised, is_rewritten):
    tokenizer = tiny_tokenizer(TEMPLATE)
    renderer = ChatRenderer(tiny_plan(agent_model, TOOLS).agent, tokenizer)
    text, prompt = renderer.template.encode([QUESTION])
    tokens = prompt.tokens
    conversation = Conversation(renderer, Task(0, 0, tokens, text, "", "", {}, [QUESTION]), Scripted(tokenizer, ["a"]))
    earlier = asyncio.run(conversation.ask(TurnRequest([QUESTION]))).messages
    messages = chat(prose(HUGE)) if is_rewritten else [*earlier, {"role": "tool", "content": prose(HUGE)}]
    assert asyncio.run(conversation.ask(TurnRequest(messages))) is None and conversation.limit == "length"
    assert 0 < sum(tokenised) < HUGE / 100


@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize("sizes", [(90_000, 9), (90_000, 60), (60, 90_000)])
def test_a_reward_model_reads_only_the_end(tmp_path, tokenised, has_template, sizes):
    save_judge(tmp_path, template=has_template)
    judge = RewardModel(
        tiny_plan("none", *judged_by(tmp_path), "reward.reward_model.rollout.max_model_len=51").reward_model
    )
    question, answer = map(prose, sizes)
    encoded = judge.encode([*chat(question), {"role": "assistant", "content": answer}])
    assert 0 < sum(tokenised) < 45_000
    (tokenizer := tiny_tokenizer()).truncation_side = "left"
    texts = [f"<bos>user: {question}\nassistant: {answer}\n"] if has_template else [question, answer]
    assert encoded["input_ids"].tolist() == tokenizer(*texts, truncation=True, max_length=51)["input_ids"]
