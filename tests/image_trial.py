"""One model with images through the engine, the learner and an export, each time beside plain transformers."""

import json
from dataclasses import replace

import PIL.Image
import torch
from transformers import AutoModelForImageTextToText

from tests.family_trial import TEMPERATURE, relative_difference
from tests.integration.test_learner import saved
from tests.integration.test_torch_engine import complete
from tests.plans import tiny_plan
from tests.samples import update
from tests.vision_families import noise, noise_image
from verl_ext.algorithms.sample import Sample
from verl_ext.checkpoint.export import export
from verl_ext.config.changes import result_settings
from verl_ext.core.episode import Episode, Reward, Segment
from verl_ext.core.images import Image
from verl_ext.core.stored_images import StoredImage
from verl_ext.core.task import Task
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.data.vision_families import placeholder_ids
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.model import TorchModel
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.rollout.groups import summarise

WIDE, TALL = noise_image(0), noise_image(1, (64, 130))
_painted = noise(0)
_painted.paste(PIL.Image.new("RGB", (14, 14), "magenta"), (56, 42))
PAINTED = Image.of_pil(_painted)
"""`WIDE` with one block changed. It has the same tokens."""
PROMPTS = [
    ["Some text that all share. What now?"],
    ["Some text that all share. ", WIDE, "What now?"],
    ["Some text that all share. ", PAINTED, "What now?"],
    ["Some text that all share. ", WIDE, " and ", TALL, " differ how?"],
]
SETTINGS = "data.train_batch_size=4", f"rollout.temperature={TEMPERATURE}", "actor.optim.lr=2e-3"
SETTINGS += "actor.optim.clip_grad=1e9", "data.max_prompt_length=400"


def image_plan(path, *settings):
    return replace(tiny_plan(path, *SETTINGS, *settings), reads_images=True)


def image_sample(key, draw, score, prompt, answer, log_probs):
    segment = Segment()
    segment.add_observed(*prompt.chunks())
    segment.add_sampled(answer, log_probs, 0)
    episode = Episode([segment], reward=Reward(score))
    [summary] = summarise(Task(draw, draw, [0], "", "", None), {key: episode}, False, False).episodes
    return Sample(summary, episode.columns(), images={n: StoredImage(image) for n, image in prompt.images.items()})


class ImageTrial:
    """Two answers to each of the `PROMPTS`."""

    def __init__(self, path, *settings):
        self.path, self.plan = path, image_plan(path, *settings)
        self.template = ChatTemplate(self.plan.data, load_tokenizer(self.plan.model))
        self.banned = placeholder_ids(self.plan.model)
        self.engine, self.step = TorchModel(self.plan.engine), 0
        self.requests = [
            Request(
                id=f"{draw}/{n}",
                prompt=self.encoded(parts),
                sampling=Sampling(max_tokens=3 + 3 * n, temperature=TEMPERATURE, banned_ids=self.banned),
                seed=n,
            )
            for draw, parts in enumerate(PROMPTS)
            for n in range(2)
        ]

    def encoded(self, parts):
        images = {part.digest: part for part in parts if isinstance(part, Image)}
        content = "".join(getattr(part, "mark", part) for part in parts)
        return self.template.encode([{"role": "user", "content": content}], images=images)[1]

    def new_learner(self):
        return Learner(self.plan.learner, Ranks(self.plan.learner.mesh), 10)

    @torch.no_grad()
    def generate(self, requests=None):
        self.engine.batcher.forget()
        return complete(self.engine, requests or self.requests)

    def samples(self, answers):
        return [
            image_sample(one.id, n // 2, n % 2, one.prompt, answers[one.id].tokens, answers[one.id].log_probs)
            for n, one in enumerate(self.requests)
        ]

    def train(self, learner, samples):
        """Return the metrics and the gradient. The engine gets the new weights."""
        policy, seen, self.step = learner.policy, {}, self.step + 1
        with policy._optimizer.register_step_pre_hook(
            lambda *_: seen.update({name: parameter.grad.clone() for name, parameter in policy.parameters.items()})
        ):
            metrics = update(learner, samples, self.step).metrics
        with torch.no_grad():
            self.engine.load_weights([{name: parameter.data} for name, parameter in policy.parameters.items()])
        return metrics, seen

    def plain_log_probs(self, model, request, answer, temperature=TEMPERATURE):
        """The stock processor makes the whole prompt from pixels, and the stock wrapper reads it."""
        parts, stock = PROMPTS[int(request.id[0])], self.template.processor.stock
        blocks = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        messages = [{"role": "user", "content": blocks}]
        text = stock.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        pictures = [part.open() for part in parts if isinstance(part, Image)]
        inputs = stock(
            text=[text], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
        )
        assert inputs["input_ids"][0].tolist() == request.prompt.tokens
        inputs.pop("attention_mask")
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            more = torch.tensor([answer]) * (name == "input_ids")
            inputs[name] = torch.cat([inputs[name], more], 1)
        logits = model(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1] / temperature
        return logits.index_fill(1, torch.tensor(self.banned), -torch.inf).log_softmax(-1)[range(len(answer)), answer]

    def plain(self, model, answers):
        return [self.plain_log_probs(model, request, answers[request.id].tokens) for request in self.requests]

    def gap(self, plain, answers):
        found = [log_prob for request in self.requests for log_prob in answers[request.id].log_probs]
        return (torch.cat(plain) - torch.tensor(found)).abs().max().item()

    def exported(self, learner, folder, **options):
        checkpoint = saved(learner, folder / "checkpoint")
        (checkpoint / "state.json").write_text(json.dumps({"settings": result_settings(self.plan)}, default=str))
        export(checkpoint, folder / "export", **options)
        return str(folder / "export")


def plain_model(path):
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def require_agreement(path, folder, *settings):
    """Compare log-probs, gradients, and an export after one update. Return the trial and its learner."""
    trial, model = ImageTrial(path, *settings), plain_model(path)
    learner, answers = trial.new_learner(), trial.generate()
    plain = trial.plain(model, answers)
    assert trial.gap(plain, answers) < 1e-4
    assert abs(answers["1/0"].log_probs[0] - answers["2/0"].log_probs[0]) > 1e-4  # one block of pixels differs
    samples = trial.samples(answers)
    metrics, gradient = trial.train(learner, samples)
    assert metrics["rollout/log_prob_gap_max"] < 1e-4
    loss = sum(-(one["advantages"] * log_probs).sum() for one, log_probs in zip(samples, plain, strict=True))
    (loss / sum(one.length for one in samples)).backward()
    expected = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}
    of_tower = {
        name for name in expected if not any(part in name for part in ("language_model", "text_model", "lm_head"))
    }
    assert bool(of_tower & gradient.keys()) == trial.plan.model.trains_tower
    for names in (expected.keys() - of_tower, of_tower & gradient.keys()):
        if names:
            assert relative_difference({n: gradient[n] for n in names}, {n: expected[n] for n in names}) < 1e-4
    later = trial.generate()
    assert later != answers
    with torch.no_grad():
        assert trial.gap(trial.plain(plain_model(trial.exported(learner, folder)), later), later) < 1e-4
    return trial, learner
