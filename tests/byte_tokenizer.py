"""A tokenizer that loses nothing: a token for each byte, and the special tokens that a test names."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def byte_tokenizer(template, specials):
    tokens = ["<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted(specials))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="<eos>", bos_token="<bos>")
