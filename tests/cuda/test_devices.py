"""Whole updates and answers with every GPU tensor fake: one on the wrong device raises, as it would there."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.families import save_family
from tests.family_trial import plain_model, requests
from tests.integration.test_several_ranks import SETTINGS, split_by, uneven_batch
from tests.integration.test_torch_engine import complete
from tests.plans import tiny_plan
from tests.pretend import fused_attention, lone_rank, trusting_probes
from tests.samples import update
from verl_ext.engines.torch import model as engine_model
from verl_ext.kernels import flex_attention
from verl_ext.learner.learner import Learner

aten = torch.ops.aten


class FakeOnTheGpu(TorchDispatchMode):
    """CPU tensors stay real, so the code around the passes runs as it is. What comes back from the GPU is all ones."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def move(self, parameters, buffers, device):
        """FSDP assigns to `.data`, which cannot turn a real tensor into a fake one."""
        for tensor in (each for each in [*parameters, *buffers] if each.device.type != "cuda"):
            moved = FakeTensor(self._fake, torch.empty_like(tensor, device="meta"), torch.device("cuda", 0))
            moved.requires_grad, moved._is_param = tensor.requires_grad, isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, moved)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given = tree_leaves((arguments, keywords := keywords or {}))
        if any(isinstance(tensor, torch.distributed.tensor.DTensor) for tensor in given):
            return NotImplemented
        if not any(
            isinstance(tensor, FakeTensor) or (isinstance(tensor, torch.device) and tensor.type == "cuda")
            for tensor in given
        ):
            return operation(*arguments, **keywords)
        if operation in (aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default):
            return torch.ones((), dtype=arguments[0].dtype).item()
        if operation is aten.index.Tensor and any(
            tensor is not None and tensor.dtype == torch.bool for tensor in arguments[1]
        ):
            operation, arguments = aten.clone.default, arguments[:1]  # a mask of ones selects everything
        if operation.overloadpacket in (aten.to, aten._to_copy) and not isinstance(source := arguments[0], FakeTensor):
            # torch would copy a small one for real.
            arguments = FakeTensor(self._fake, source.to("meta"), source.device), *arguments[1:]
        with self._fake:
            result = operation(*arguments, **keywords)
        if isinstance(result, FakeTensor) and result.device.type == "cpu":
            return torch.ones(result.shape, dtype=result.dtype)
        return result


@pytest.fixture
def fake_gpu(gpu, monkeypatch):
    mode, make = FakeOnTheGpu(), torch.tensor
    monkeypatch.setattr(flex_attention, "compiled", lambda: flex_attention._attend)
    monkeypatch.setattr(_fsdp_init, "_move_states_to_device", mode.move)
    # These would ask the driver, or refuse a fake tensor.
    monkeypatch.setattr(torch, "tensor", lambda data, device=None, **more: make(data, **more).to(device))
    monkeypatch.setattr(torch._C, "_select_conv_backend", lambda *_, **__: torch._C._ConvBackend.Cudnn)
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist())
    with fused_attention(), sdpa_kernel(SDPBackend.MATH):
        torch._C._set_only_lift_cpu_tensors(True)  # a list becomes a tensor on the CPU first
        yield mode
        torch._C._set_only_lift_cpu_tensors(False)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_the_torch_engine_keeps_each_tensor_on_its_device(fake_gpu, tmp_path, monkeypatch, family):
    plan = tiny_plan(save_family(tmp_path, family), "trainer.device=cuda", "rollout.name=torch")
    monkeypatch.setattr(engine_model, "agree", lambda *_: True)
    monkeypatch.setattr(engine_model, "PROBE_ERRORS", ())
    weights = dict(plain_model(tmp_path).named_parameters())
    monkeypatch.setattr(nn.Module, "to", lambda part, to: fake_gpu.move(part.parameters(), part.buffers(), to) or part)
    with fake_gpu, torch.no_grad():
        engine = engine_model.TorchModel(plan.engine)
        engine.release_memory()
        engine.load_weights([{name: tensor.data.cuda(0) for name, tensor in weights.items()}])
        answers = complete(engine, requests())
    assert not engine.notes and len(answers) == 6


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", ()),
        ("qwen2", (split_by(2), "algorithm.adv_estimator=gae", "actor.use_kl_loss=true", "ref.update_freq=1")),
        ("llama", ("model.lora_rank=2", "algorithm.use_kl_in_reward=true", "actor.policy_loss.loss_mode=gspo")),
        (
            "gemma3_wrapper",
            ("actor.fsdp_config.model_dtype=bfloat16", "algorithm.rollout_correction.rollout_is=sequence"),
        ),
        ("gpt_oss", (split_by(4),)),
        ("qwen3_moe", ("actor.fsdp_config.fsdp_size=2",)),
        ("qwen3_5_wrapper", (split_by(2),)),
    ],
)
def test_an_update_keeps_each_tensor_on_its_device(fake_gpu, tmp_path, family, settings):
    plan = tiny_plan(
        save_family(tmp_path, family), *SETTINGS, "trainer.device=cuda", "trainer.n_gpus_per_node=4", *settings
    )
    with lone_rank(plan.learner.mesh) as ranks, trusting_probes(), fake_gpu:
        ranks.gather = lambda value: [value] * ranks.count
        learner = Learner(plan.learner, ranks, 10)
        metrics = update(learner, uneven_batch()).metrics
    assert learner.updates and learner.policy.network.packed and metrics["perf/mfu/actor"] > 0
    assert {tensor.device.type for tensor in learner.policy.parameters.values()} == {"cuda"}
