"""One model through the engine, the learner and an export, each time beside plain transformers."""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from tests.families import FAMILIES, LATECOMERS, save_family
from tests.integration.test_learner import saved
from tests.integration.test_torch_engine import complete
from tests.plans import tiny_plan
from tests.samples import sample, segment, update
from verl_ext.checkpoint.export import export
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.runners import PagedRunner
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.models.layers import experts_of
from verl_ext.models.loading import auto_class

TEMPERATURE = 0.7


def plain_model(path):
    model = auto_class(AutoConfig.from_pretrained(path))
    model = model.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()
    for name in vars(model.config).keys() & {"image_token_id", "video_token_id", "audio_token_id"}:
        setattr(model.config, name, -1)  # with no image to stand for, a sampled placeholder is a token like any other
    return model


def plain_log_probs(model, prompt, answer):
    logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(answer)), answer]


def requests(prompts=2, siblings=3):
    """All pass the windows of 16 tokens, and longrope's first of 40. The prompts share their beginning."""
    rng = random.Random(0)
    shared = rng.choices(range(4, 44), k=20)
    return [
        Request(
            id=f"{draw}/{n}",
            prompt=prompt,
            sampling=Sampling(max_tokens=2 + 3 * (n % 3), temperature=TEMPERATURE),
            seed=10 * draw + n,
        )
        for draw, prompt in enumerate(shared + rng.choices(range(4, 44), k=21 + 4 * n) for n in range(prompts))
        for n in range(siblings)
    ]


class Trial:
    def __init__(self, path, *settings):
        base = "data.train_batch_size=4", f"rollout.temperature={TEMPERATURE}", "actor.optim.lr=2e-3"
        self.path, plan = path, tiny_plan(path, *base, "actor.optim.clip_grad=1e9", *settings)
        self.engine, self.learner = TorchModel(plan.engine), Learner(plan.learner, Ranks(plan.learner.mesh), 10)
        self.requests, self.step = requests(), 0

    @torch.no_grad()
    def generate(self, requests=None):
        self.engine.batcher.forget()
        return complete(self.engine, requests or self.requests)

    def samples(self, answers):
        samples = []
        for index, request in enumerate(self.requests):
            answer = answers[request.id]
            answered = segment(request.prompt.tokens, answer.tokens, log_probs=answer.log_probs)
            samples.append(sample(request.id, int(request.id.split("/")[0]), index % 2, answered))
        return samples

    def train(self, samples):
        """Return the metrics and the gradient. The engine gets the new weights."""
        policy, seen, self.step = self.learner.policy, {}, self.step + 1
        with policy._optimizer.register_step_pre_hook(
            lambda *_: seen.update({name: parameter.grad.clone() for name, parameter in policy.parameters.items()})
        ):
            metrics = update(self.learner, samples, self.step).metrics
        with torch.no_grad():
            self.engine.load_weights([{name: parameter.data} for name, parameter in policy.parameters.items()])
        return metrics, seen

    @torch.no_grad()
    def gap(self, model, answers):
        return max(
            (
                plain_log_probs(model, request.prompt.tokens, answers[request.id].tokens)
                - torch.tensor(answers[request.id].log_probs)
            )
            .abs()
            .max()
            .item()
            for request in self.requests
        )

    def plain_gradient(self, model, answers, samples):
        tokens = sum(trained.length for trained in samples)
        for request, trained in zip(self.requests, samples, strict=True):
            log_probs = plain_log_probs(model, request.prompt.tokens, answers[request.id].tokens)
            (-(trained["advantages"] * log_probs).sum() / tokens).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}

    def exported(self, folder, **options):
        checkpoint = saved(self.learner, folder / "checkpoint")
        (checkpoint / "state.json").write_text(json.dumps({"settings": {"actor_rollout_ref.model.path": self.path}}))
        export(checkpoint, folder / "export", **options)
        return str(folder / "export")

    def table_row(self, name):
        network, runner = self.learner.policy.network, self.engine.batcher.runner
        layers = {
            "windows": any(layer.window for layer in network.shape.attention),
            "experts": experts_of(network.model),
            "recurrence": network.architecture.recurrent,
            "wrapper": "text_config" in json.loads(Path(self.path, "config.json").read_text()),
        }
        engine = "batched" if isinstance(runner, PagedRunner) else "one at a time"
        learner = "prefix tree" if network.packed else "padded"
        return f"| `{name}` | {', '.join(kind for kind, has in layers.items() if has)} | {engine} | {learner} |"


def relative_difference(found, expected):
    """Of two gradients, as whole vectors."""
    squares = sum((tensor - expected.get(name, 0)).square().sum() for name, tensor in found.items())
    return (squares / sum(tensor.square().sum() for tensor in expected.values())).sqrt().item()


def write_table(page):
    """Put a row for each family below the page's heading of the table."""
    with tempfile.TemporaryDirectory() as folder:
        rows = [Trial(save_family(Path(folder, name), name)).table_row(name) for name in FAMILIES | LATECOMERS]
    page.write_text(
        re.sub(
            r"(?m)(^\| Family \| Has \|.*\n.*\n)(\|.*\n)*",
            lambda found: found[1] + "\n".join([*rows, ""]),
            page.read_text(),
        )
    )


if __name__ == "__main__":
    write_table(Path(sys.argv[1]))
