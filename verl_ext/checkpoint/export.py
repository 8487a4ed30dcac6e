"""Writing a checkpoint's policy as a Hugging Face folder, one bucket of weights at a time."""

import json
import shutil
from pathlib import Path

from verl_ext.checkpoint import names
from verl_ext.checkpoint.files import as_os_error, damaged_files, seal
from verl_ext.checkpoint.shards import ShardReader, buckets_of, write_tensors
from verl_ext.core.errors import UserError
from verl_ext.system.durable import sync, write_atomically

CHECKSUMS = "checksums.json"
_FILE_NUMBERS = 1 << 29  # 2 GiB of float32
_METADATA = {"format": "pt"}


def export(checkpoint: Path, output: Path, merge: bool = False) -> None:
    """A LoRA checkpoint gives its adapter or, with `merge`, the base model with the adapter added in."""
    partial = names.partial(output)
    try:
        shutil.copytree(checkpoint / names.DESCRIPTION, partial, dirs_exist_ok=True)
        reader = ShardReader(checkpoint / names.POLICY)
        if has_adapter(checkpoint):
            _write_adapter(reader, partial, merge, checkpoint / names.STATE)
        else:
            _write_model(reader, partial)
        checksums = seal(partial, sorted(path for path in partial.rglob("*") if path.is_file()))
        write_atomically(partial / CHECKSUMS, json.dumps(checksums, indent=1))
        partial.rename(output)
        sync(output.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def merge_adapter(base: str, adapter: str, output: Path) -> None:
    """Write a whole model from a base and an adapter, each a folder or a hub name."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), adapter)
    model.merge_and_unload().save_pretrained(output)
    AutoTokenizer.from_pretrained(adapter if Path(adapter, "tokenizer_config.json").exists() else base).save_pretrained(
        output
    )


def has_adapter(checkpoint: Path) -> bool:
    return (checkpoint / names.DESCRIPTION / "adapter_config.json").exists()


def ensure_export(checkpoint: Path) -> bool:
    """Give the checkpoint a whole Hugging Face folder. Return whether a damaged one was replaced."""
    output = checkpoint / names.EXPORT
    try:
        if not damaged_files(output, dict(json.loads((output / CHECKSUMS).read_text()))):
            return False
    except (OSError, ValueError, TypeError):
        pass
    existed = output.exists()
    shutil.rmtree(output, ignore_errors=True)
    export(checkpoint, output)
    return existed


def _write_model(reader: ShardReader, folder: Path) -> None:
    buckets, weight_map, size = buckets_of(reader.shapes, _FILE_NUMBERS), dict[str, str](), 0
    for number, bucket in enumerate(buckets, 1):
        file = f"model-{number:05}-of-{len(buckets):05}.safetensors" if len(buckets) > 1 else "model.safetensors"
        write_tensors(folder / file, {name: reader.read(name) for name in bucket}, _METADATA)
        weight_map |= dict.fromkeys(bucket, file)
        size += (folder / file).stat().st_size
    if len(buckets) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _write_adapter(reader: ShardReader, folder: Path, merge: bool, state: Path) -> None:
    weights = folder / "adapter_model.safetensors"
    write_tensors(weights, {f"base_model.model.{name}": reader.read(name) for name in reader.shapes}, _METADATA)
    if not merge:
        (folder / "config.json").unlink()  # beside it, transformers would look for full weights here
        return
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM

    from verl_ext.models.config import load_model_config
    from verl_ext.models.identity import weights_identity
    from verl_ext.models.loading import load_checked, require_whole

    base_name, generation = (
        str(PeftConfig.from_pretrained(str(folder)).base_model_name_or_path),
        folder / "generation_config.json",
    )
    recorded = json.loads(state.read_text())["settings"]["actor_rollout_ref.model.path"]
    if recorded.startswith("content ") and recorded != weights_identity(base_name):
        raise UserError(f"{base_name} no longer holds the weights that the adapter was trained on. Restore them.")
    base, missing, _ = load_checked(
        AutoModelForCausalLM, base_name, config=load_model_config(str(folder)), dtype="float32"
    )
    require_whole(base_name, missing, [])
    merged, stop_tokens = PeftModel.from_pretrained(base, folder).merge_and_unload(), generation.read_text()
    weights.unlink()
    (folder / "adapter_config.json").unlink()
    with as_os_error():
        merged.save_pretrained(folder)
    generation.write_text(stop_tokens)
