"""Fingerprints of a model's weights, tokenizer and config, so that a resume notices an edit but not a move."""

import hashlib
import json
from pathlib import Path
from typing import Any

from verl_ext.core.hub import from_pretrained

_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 2**16
_NOT_IN_RESULTS = {"transformers_version", "dtype", "torch_dtype", "architectures", "use_cache", "_name_or_path"}


def content(value: Any) -> str:
    """Return a short digest of a JSON value, in the form in which checkpoints store it."""
    return f"content {hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]}"


def weights_identity(path: str) -> str:
    """Return a hub model's name, or a digest of samples from each local weight file. Whole files take minutes."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return path.rstrip("/")
    digest = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with file.open("rb") as weights:
            for sample in range(_SAMPLES_PER_FILE):
                weights.seek(file.stat().st_size * sample // _SAMPLES_PER_FILE)
                digest.update(weights.read(_SAMPLE_BYTES))
    return content(digest.hexdigest())


def tokenizer_identity(tokenizer: Any) -> str:
    """Return a digest of everything in a tokenizer that decides the ids of a text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
    rules = {name: rule for name, rule in rules.items() if name not in ("version", "truncation", "padding")}
    return content([rules, tokenizer.bos_token, tokenizer.eos_token])  # a chat template may print these two


def config_identity(path: str) -> str:
    """Return a digest of config.json, without the fields that cannot affect a result."""
    from transformers import PreTrainedConfig

    fields = from_pretrained(PreTrainedConfig.get_config_dict, path)[0]
    ignored = {*_NOT_IN_RESULTS, "_commit_hash", "eos_token_id"}  # eos_token_id is compared as one of the stop tokens
    return content({name: value for name, value in fields.items() if name not in ignored})
