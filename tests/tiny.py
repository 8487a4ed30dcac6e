"""Tiny random models with a character tokenizer, made on the spot."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<eos>", "<bos>", "<unk>", "<end>"]
CHARACTERS = string.digits + string.ascii_lowercase + " +?:\n"
VOCAB_SIZE = 48  # three rows more than the tokenizer has tokens
CHAT_TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}bot:{% endif %}"
)


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIALS)
    tokens = {"eos_token": "<eos>", "pad_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **tokens)


def tiny_model(family="llama", seed=0, **changes):
    settings = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    settings |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.08}
    settings |= {"max_position_embeddings": 1024, "tie_word_embeddings": True}
    if family != "gpt2":
        settings |= {"intermediate_size": 100, "num_key_value_heads": 1, "head_dim": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
    model.generation_config.eos_token_id = [0, 3]
    return model.eval()


def save_tiny(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
