"""Every name and argument of vLLM's that we use exists in the oldest and the newest release that we support."""

import re
import shutil

import pytest
import torch

from tests.plans import tiny_plan
from tests.vllm_releases import (
    ENGINE,
    calls_with_our_arguments,
    fetch_source,
    image_arguments_of,
    mismatches,
    supported_releases,
    variables_of,
)
from verl_ext.engines.vllm import images, options

# One mistake of each kind: the file, the right text, and the wrong text. mypy must name the part that is misspelt.
MISTAKES = [
    ("engine.py", "from vllm.usage.usage_lib import", "from vllm.usage.wrong_module import"),
    ("engine.py", "import EngineDeadError", "import wrong_import"),
    ("engine.py", "llm.resume_generation()", "llm.wrong_method()"),
    ("engine.py", "clear_cache=True", "wrong_keyword=True"),
    ("engine.py", 'mode="abort"', 'mode="wrong_value"'),
    ("engine.py", "self._llm.model_config.enable_sleep_mode", "self._llm.model_config.wrong_setting"),
    ("engine.py", "return_sampling_mask=True", "wrong_late_argument=True"),
    ("options.py", '"skip_tokenizer_init"', '"wrong_engine_argument"'),
    ("options.py", '"flat_logprobs"', '"wrong_sampling_argument"'),
    ("options.py", '"processed_logprobs"', '"wrong_choice"'),
    ("options.py", '"mm_device_do_normalize"', '"wrong_image_argument"'),
    ("engine.py", '"prompt_token_ids"', '"wrong_prompt_key"'),
    ("engine.py", "renderer.mm_processor_cache", "renderer.wrong_cache"),
    ("engine.py", "scheduler.encoder_cache_size", "scheduler.wrong_size"),
    ("images.py", "cache.touch_sender_cache_item", "cache.wrong_cache_method"),
    ("images.py", "offset=span.start", "wrong_range_argument=span.start"),
    ("images.py", "MultiModalFieldConfig.shared", "MultiModalFieldConfig.wrong_field_kind"),
    ("outputs.py", "table.start_indices]", "table.wrong_field]"),
    ("adapter.py", "lora_path=folder", "wrong_adapter_argument=folder"),
    ("weights.py", "parallel_config.world_size_across_dp", "parallel_config.wrong_property"),
    ("worker.py", "info.can_load()", "info.wrong_layer_method()"),
    ("worker.py", "worker.get_model()", "worker.wrong_worker_method()"),
]


@pytest.fixture(scope="module", params=supported_releases(), ids="{0[0]}.{0[1]}".format)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def source(release, pytestconfig):
    return fetch_source(release, pytestconfig.cache.mkdir("vllm_sources"))


@pytest.fixture(scope="module")
def found(source, tmp_path_factory):
    """What mypy finds in our code and, in the same run since that is cheaper, in a copy of it with the mistakes."""
    folder = tmp_path_factory.mktemp("checked")
    copy = shutil.copytree(ENGINE, folder / "with_mistakes")
    for name, right, wrong in MISTAKES:
        text = (copy / name).read_text()
        assert right in text
        (copy / name).write_text(text.replace(right, wrong))
    (copy / "calls.py").write_text(calls_with_our_arguments(copy))
    (folder / "calls.py").write_text(calls_with_our_arguments(ENGINE))
    return mismatches(source, [*ENGINE.glob("*.py"), folder / "calls.py", *copy.glob("*.py")])


def test_our_names_and_arguments_exist(found):
    assert [line for line in found if "with_mistakes" not in line] == []


def test_each_kind_of_mistake_is_found(found):
    assert [wrong for *_, wrong in MISTAKES if re.search(r"wrong_\w+", wrong)[0] not in "".join(found)] == []


def test_our_environment_variables_exist(release, source, monkeypatch):
    monkeypatch.setattr(options, "vllm_release", lambda: release)
    settings = tiny_plan("model", "rollout.name=vllm").engine.replace(deterministic=True)
    names = {name for device in ("cpu", "cuda") for name in options.environment(settings.replace(device=device), 1)}
    assert {name for name in names if name.startswith("VLLM_")} - variables_of(source) == set()


@pytest.mark.parametrize(
    ("family", "module"),
    [(name, name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "llava", "mistral3")]
    + [("gemma3", "gemma3_mm"), ("gemma4", "gemma4_mm"), ("glm4v", "glm4_1v")],
)
def test_each_model_reads_the_tensors_that_we_give_it_for_an_image(source, family, module):
    names = ["pixel_values", "pixel_attention_mask", "image_position_ids"]
    names += ["image_grid_thw"] if family.startswith(("qwen", "glm")) else []
    joined, stacked = images.tower_arguments(family, dict.fromkeys(names, torch.zeros(1, 1)))
    assert {*joined, *stacked} == image_arguments_of(source, module) - {"image_embeds"}
