"""Images through real vLLM, against plain transformers.

vLLM starts slowly, so only a few families run by default. `make test-vllm-images` runs them all.
"""

import asyncio
import os

import pytest
import torch
from transformers import AutoModelForImageTextToText
from vllm.multimodal.utils import group_and_batch_mm_items

from tests import commands
from tests.task import metrics_of, task_settings
from tests.vision_families import RELATIVES, VISION_FAMILIES, noise, noise_image, save_vision_family
from tests.vllm.engines import TEMPERATURE, buckets_of, perturb, plan_for, request, started
from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage, Image
from verl_ext.core.model_input import Item, ModelInput
from verl_ext.data.processor import Processor
from verl_ext.data.vision_families import placeholder_ids
from verl_ext.engines.vllm.engine import VllmEngine
from verl_ext.engines.vllm.images import ImageInputs
from verl_ext.engines.vllm.weight_names import WeightTranslator
from verl_ext.models.layers import vision_towers_of

TWO_WAY = "gemma3", "gemma4"
BFLOAT16_ONLY = "qwen3_5", "qwen3_5_moe"
# A family, and what is trained.
CASES = [("qwen3_vl", "decoder"), ("idefics3", "decoder")]
if os.environ.get("ALL_VISION_FAMILIES"):
    names = [name for name in VISION_FAMILIES | RELATIVES if name not in TWO_WAY + BFLOAT16_ONLY]
    CASES = [(name, "decoder") for name in names]
    CASES += [("qwen2_5_vl", "adapters"), ("qwen3_vl", "merged adapters")]
TEXT = "What do these two pictures have in common? Look closely."  # it leaves whole blocks in the prefix cache
FIRST, SECOND = noise_image(1), noise_image(2, (60, 130))


def plan_with_images(path, trained="decoder", **model):
    lora = {"lora_rank": 4, "lora_alpha": 4, "lora": {"merge": "merged" in trained}} if "adapters" in trained else {}
    plan = plan_for(path, model=lora | model, kv_cache_gib=0.02)
    return plan.replace(model=plan.model.replace(reads_images=True))


def with_one_block_changed():
    picture = noise(1)
    picture.paste((255, 255, 255), (42, 28, 70, 56))
    return Image.of_pil(picture)


class Reference:
    """Plain transformers, with the stock processor's own tokens and pixels for a whole prompt."""

    def __init__(self, settings):
        self.model = AutoModelForImageTextToText.from_pretrained(settings.path, dtype=torch.float32)
        self.processor, self.banned = Processor(settings), placeholder_ids(settings)
        self.towers = tuple(f"{name}." for name in vision_towers_of(self.model))

    def request(self, *parts, name="a"):
        tokenizer = self.processor.stock.tokenizer
        prompt = self.processor.encode(parts, lambda text: tokenizer.encode(text, add_special_tokens=False))
        return request(name, prompt=prompt, banned_ids=self.banned, max_tokens=6)

    @torch.no_grad()
    def gap(self, parts, answer):
        text = "".join(part if isinstance(part, str) else self.processor.mark for part in parts)
        images = [part.open() for part in parts if isinstance(part, Image)]
        inputs = self.processor.stock(
            text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )
        added = torch.tensor([answer.tokens])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], added], 1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], 0 * added], 1)
        logits = self.model(**inputs).logits[0, -len(answer.tokens) - 1 : -1] / TEMPERATURE
        logits[:, self.banned] = -torch.inf
        expected = logits.log_softmax(-1).gather(1, added.T)[:, 0]
        return (expected - torch.tensor(answer.log_probs)).abs().max().item()

    @torch.no_grad()
    def train(self, trained):
        """Change the weights, and return the tensors that a learner would send."""
        if trained == "tower":  # alone, so that only stale features could explain a gap
            for name in self.towers:
                perturb(self.model.get_submodule(name[:-1]))
            return list(self.model.named_parameters())
        decoder = {name: values for name, values in self.model.named_parameters() if not name.startswith(self.towers)}
        if trained == "decoder":
            return [(name, values.add_(0.03 * torch.randn_like(values))) for name, values in decoder.items()]
        adapters, base = {}, type(self.model).from_pretrained(self.model.name_or_path, dtype=torch.float32)
        for name in (name.removesuffix(".weight") for name in decoder if name.endswith("_proj.weight")):
            weight = base.get_submodule(name).weight
            down, up = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 4)
            adapters |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            self.model.get_submodule(name).weight.copy_(weight + up @ down)
        return list(adapters.items())


def answers_to(engine, run, requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return run(together())


@pytest.fixture(scope="class", params=CASES, ids="{0[0]}-{0[1]}".format)
def case(request, tmp_path_factory):
    family, trained = request.param
    plan = plan_with_images(save_vision_family(tmp_path_factory.mktemp("model"), family), trained, image_cache_mib=2)
    reference = Reference(plan.model)
    takes_images_singly = family not in ("idefics3", "qwen2_5_vl")
    with started(plan.replace(deterministic=takes_images_singly)) as (engine, run):
        run(engine.load_weights(buckets_of(reference.train(trained), 5)))
        yield engine, run, reference, trained


class TestFamily:
    def test_log_probs_are_transformers_before_and_after_updates(self, case):
        engine, run, reference, trained = case
        rows = [
            (TEXT,),
            ("Look:", FIRST, TEXT),
            ("Look:", FIRST, " and ", SECOND, TEXT),
            ("A", SECOND, "B", SECOND, "?"),
        ]
        requests = [reference.request(*row, name=str(index)) for index, row in enumerate(rows)]
        answers = answers_to(engine, run, requests) + answers_to(engine, run, requests)  # then from the caches
        assert max(map(reference.gap, rows * 2, answers)) < 1e-3
        for part in [trained, "tower"] if trained == "decoder" else [trained]:
            if part == "tower":  # only the translator knows whether the tower is trained, so vLLM need not start again
                settings = engine._settings
                engine._translator = WeightTranslator(settings.replace(model=settings.model.replace(trains_tower=True)))
            run(engine.sleep())
            run(engine.load_weights(buckets_of(reference.train(part), 5)))
            assert reference.gap(rows[1], answers[1]) > 3e-3
            answers = answers_to(engine, run, requests)
            assert max(map(reference.gap, rows, answers)) < 1e-3

    def test_equal_ids_with_other_pixels_share_nothing(self, case):
        engine, run, reference, _ = case
        row, changed = (("Look:", image, TEXT) for image in (FIRST, with_one_block_changed()))
        assert reference.request(*row).prompt.tokens == reference.request(*changed).prompt.tokens
        run(engine.generate(reference.request(*row)))
        answer = run(engine.generate(reference.request(*changed)))
        assert 10 * reference.gap(changed, answer) < reference.gap(row, answer)

    def test_a_placeholder_outside_an_image_is_text(self, case):
        engine, run, reference, _ = case
        stray, other = (
            reference.processor.placeholder_id,
            reference.processor.stock.tokenizer.convert_tokens_to_ids("#"),
        )
        asked = reference.request("#", FIRST, "#?")
        tokens = [stray if token == other else token for token in asked.prompt.tokens]
        prompt = ModelInput.of(tokens, asked.prompt.items, asked.prompt.images)
        answer = run(engine.generate(request(prompt=prompt, banned_ids=(*reference.banned,), max_tokens=6)))

        def as_stray(layer, arguments):  # transformers would take the token for an image's, so it reads it as "#"
            return (arguments[0].masked_fill((arguments[0] == other) & (positions < len(tokens)), stray),)

        positions = torch.arange(len(tokens) + len(answer.tokens))
        layers = [part for part in reference.model.get_decoder().modules() if isinstance(part, torch.nn.Embedding)]
        hooks = [layer.register_forward_pre_hook(as_stray) for layer in layers]
        try:
            assert reference.gap(("#", FIRST, "#?"), answer) < 1e-3
        finally:
            for hook in hooks:
                hook.remove()

    def test_siblings_process_an_image_once_and_a_full_cache_changes_nothing(self, case, monkeypatch):
        engine, run, reference, _ = case
        processed, stock = [], Processor.pixels
        monkeypatch.setattr(Processor, "pixels", lambda self, image: processed.append(image) or stock(self, image))
        image = noise_image(3)
        answers_to(engine, run, [reference.request("A", image, "?", name=str(index)) for index in range(8)])
        assert processed == [image]
        images = [noise_image(seed) for seed in range(10, 22)]
        rows = [("A", one, "B", other, "?") for one, other in zip(images * 2, images[::-1] * 2, strict=True)]
        answers = answers_to(engine, run, [reference.request(*row, name=str(index)) for index, row in enumerate(rows)])
        assert max(map(reference.gap, rows, answers)) < 1e-3

    def test_a_damaged_image_fails_its_request_alone(self, case):
        engine, run, reference, _ = case
        row = "A", noise_image(4), "?"
        good = reference.request(*row).prompt
        damaged = Item(good.chunks()[1].tokens, Image.of(FIRST.data[:100]))
        with pytest.raises(BadImage):
            run(engine.generate(request(prompt=good.followed_by(damaged, [5]))))
        assert reference.gap(row, run(engine.generate(reference.request(*row)))) < 1e-3


def test_in_deterministic_mode_vllm_batches_no_two_images(tmp_path):
    plan = plan_with_images(save_vision_family(tmp_path, "qwen3_vl"))
    for deterministic, sizes in ((False, [2]), (True, [1, 1])):
        inputs = ImageInputs(plan.replace(deterministic=deterministic))
        items = [inputs._item(image) for image in (FIRST, with_one_block_changed())]
        assert [size for size, _ in group_and_batch_mm_items(items)] == sizes


@pytest.mark.parametrize("family", TWO_WAY)
def test_two_way_attention_is_refused_on_cpu(tmp_path, family):
    with pytest.raises(UserError, match=rf"\({family}\).*both directions.*on CPU.*name=torch"):
        asyncio.run(VllmEngine.start(plan_with_images(save_vision_family(tmp_path, family)), threads=1))


def test_a_run_on_pictures_trains_the_tower_and_vllm_follows(tmp_path):
    model, run_dir = save_vision_family(tmp_path / "model", "qwen2_5_vl"), tmp_path / "run"
    settings = "data.train_files=builtin://pictures/train", "data.max_prompt_length=128", "data.val_max_samples=0"
    settings += "rollout.name=vllm", "rollout.kv_cache_gib=0.1", "rollout.top_k=40", "trainer.runtime=local"
    settings += "actor.freeze_vision_tower=false", "algorithm.filter_groups.enable=false"
    commands.run(task_settings(tmp_path, model, run_dir, *settings, "trainer.total_training_steps=3"), tmp_path / "log")
    steps = [row for row in metrics_of(run_dir) if row["step"]]
    assert len(steps) == 3 and all(row["rollout/log_prob_gap_max"] < 1e-3 for row in steps)
    before, after = (
        AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32).model.visual.patch_embed.proj.weight
        for path in (model, run_dir / "global_step_3/actor/huggingface")
    )
    assert (after - before).abs().max() > 1e-3
