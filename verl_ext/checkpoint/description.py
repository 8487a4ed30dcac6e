"""A model's description: everything in its Hugging Face folder except the trained weights.

A checkpoint holds it, so that the checkpoint can be exported without the base model.
"""

import copy
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from verl_ext.checkpoint import names
from verl_ext.checkpoint.files import as_os_error
from verl_ext.checkpoint.tensor_files import write_tensors
from verl_ext.config.settings import ModelSettings
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids, tokenizer_path
from verl_ext.models.checkpoint_layout import CheckpointLayout, empty_model
from verl_ext.models.config import changed_fields, load_model_config
from verl_ext.models.stored import stored_files, stored_tensors

ADAPTER_CONFIG = "adapter_config.json"
_GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_CONFIG, _IMAGE_PROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"
# Files are copied only if they match these patterns, since a model's folder may also hold its owner's data.
_MODEL_FILES = ["config.json", _GENERATION_CONFIG, "*processor*.json", "LICENSE*", "NOTICE*"]
_VOCABULARY_FILES = [
    "tokenizer.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*_tokens*.json",
]
_TEMPLATE_FILES = ["tokenizer_config.json", "chat_template.*", "additional_chat_templates/*.jinja"]


@dataclass(frozen=True)
class Description:
    """A model's config, tokenizer and other files, and the tensors that training leaves alone.

    For example, `Description.of(settings).write(checkpoint)` stores them in a checkpoint.
    """

    files: dict[str, bytes]
    """The content of each file, by its relative path."""
    dtypes: dict[str, str]
    """The dtype of every tensor in the base model's files, by its name there."""
    untrained: dict[str, Tensor]
    """The tensors that no learner holds, such as those of a frozen vision tower."""

    @classmethod
    def of(cls, settings: ModelSettings, tokenizer: Any = None) -> "Description":
        """Read the description from the base model. Do so when the run begins, since that folder may change later."""
        path, trusted = settings.path, settings.trust_remote_code
        tokenizer = tokenizer or load_tokenizer(settings)
        stored = stored_tensors(path)
        config = load_model_config(path, trusted, settings.override_config)
        layout = CheckpointLayout.of(empty_model(config, trusted), stored, settings.trains_tower)
        if "num_hidden_layers" in settings.override_config:  # leave out the layers that the override removes
            stored = {name: tensor for name, tensor in stored.items() if layout.others.get(name, True)}
        tokenizer_files = _VOCABULARY_FILES + (_TEMPLATE_FILES if settings.custom_chat_template is None else [])
        has_remote_code = trusted and (hasattr(config, "auto_map") or "auto_map" in tokenizer.init_kwargs)
        # The base model's own files replace those that the tokenizer writes, wherever both exist.
        files = _saved_files(tokenizer) | stored_files(
            path, [*_MODEL_FILES, "*.py"] if has_remote_code else _MODEL_FILES
        )
        files |= stored_files(tokenizer_path(settings), tokenizer_files)
        if changed_fields(path, trusted, settings.override_config):
            files |= _saved_files(config)
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in stored.items()}
        untrained = {name: stored[name] for name in stored if name in layout.others}
        described = cls(files, dtypes, untrained).with_fields(
            "config.json", architectures=[type(layout.model).__name__]
        )
        if settings.reads_images and settings.processor_kwargs:
            described = described.with_processor_options(settings.processor_kwargs)
        return described.with_stop_tokens(stop_token_ids(settings, tokenizer), config)

    @classmethod
    def read(cls, checkpoint: Path) -> "Description":
        """Read the description that a checkpoint holds. Where it has no dtypes or untrained tensors, they are empty."""
        dtypes_file, untrained_file = checkpoint / names.STORED_DTYPES, checkpoint / names.UNTRAINED
        dtypes = json.loads(dtypes_file.read_text()) if dtypes_file.exists() else {}
        files = _contents(checkpoint / names.DESCRIPTION)
        untrained = load_file(untrained_file) if untrained_file.exists() else {}
        return cls(files, dtypes, untrained)

    def fields(self, file: str) -> dict[str, Any]:
        """Return the content of one of the JSON files, or an empty dict if it is missing."""
        return dict(json.loads(self.files.get(file, b"{}")))

    def with_fields(self, file: str, **fields: Any) -> "Description":
        """Return a copy in which one of the JSON files has these fields."""
        text = json.dumps(self.fields(file) | fields, indent=2) + "\n"
        return replace(self, files=self.files | {file: text.encode()})

    def without_file(self, file: str) -> "Description":
        return replace(self, files={name: content for name, content in self.files.items() if name != file})

    def with_stop_tokens(self, stop_ids: tuple[int, ...], config: Any) -> "Description":
        """Return a copy with these stop tokens. The model's original ones stay first, as some servers use only one."""
        fields = self.fields(_GENERATION_CONFIG) or GenerationConfig.from_model_config(config).to_diff_dict()
        fields.pop("_from_model_config", None)  # this flag lets transformers prefer config.json's stop tokens
        eos = fields.get("eos_token_id")
        listed = [token for token in (eos if isinstance(eos, list) else [eos]) if token in stop_ids]
        if set(listed) != set(stop_ids):
            fields["eos_token_id"] = list(dict.fromkeys([*listed, *stop_ids]))
        return self.without_file(_GENERATION_CONFIG).with_fields(_GENERATION_CONFIG, **fields)

    def with_processor_options(self, options: dict[str, Any]) -> "Description":
        """Return a copy whose processor prepares images as they were prepared in training."""
        fields = self.fields(_PROCESSOR_CONFIG)
        described = self
        if _IMAGE_PROCESSOR_CONFIG in self.files:
            described = described.with_fields(_IMAGE_PROCESSOR_CONFIG, **options)
        changes = {name: value for name, value in options.items() if name in fields}
        if "image_processor" in fields:  # newer models have the two configs in one file
            changes["image_processor"] = fields["image_processor"] | options
        return described.with_fields(_PROCESSOR_CONFIG, **changes) if changes else described

    def with_adapter(self, peft_config: Any) -> "Description":
        """Return a copy that describes a LoRA adapter. It drops the untrained tensors, which the base model has."""
        return replace(self, files=self.files | _saved_files(copy.deepcopy(peft_config)), untrained={})

    def write_files(self, folder: Path) -> list[Path]:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [folder / name for name in self.files]

    def write(self, checkpoint: Path) -> list[Path]:
        """Store the description in a checkpoint, and return the files written."""
        written = self.write_files(checkpoint / names.DESCRIPTION)
        (checkpoint / names.STORED_DTYPES).write_text(json.dumps(self.dtypes))
        written.append(checkpoint / names.STORED_DTYPES)
        if self.untrained:
            write_tensors(checkpoint / names.UNTRAINED, self.untrained, metadata={})
            written.append(checkpoint / names.UNTRAINED)
        return written


def whole_model(path: str, overrides: dict[str, Any] | None = None, trust_remote_code: bool = False) -> ModelSettings:
    """Return settings for a model that is only described, and never run."""
    return ModelSettings(path=path, trust_remote_code=trust_remote_code, override_config=overrides or {}, max_length=0)


def _saved_files(savable: Any) -> dict[str, bytes]:
    """Return the files that a config's or a tokenizer's `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder, as_os_error():
        savable.save_pretrained(folder)
        return _contents(Path(folder))


def _contents(folder: Path) -> dict[str, bytes]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
