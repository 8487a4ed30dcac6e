"""The torch engine's GPU path on CPU tensors, in Triton's interpreter. `test_engine_kernels.py` starts these tests."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests import image_trial
from tests.families import save_family
from tests.family_trial import TEMPERATURE, plain_model
from tests.image_trial import ImageTrial
from tests.integration.test_torch_engine import complete, largest_gap, weights_of
from tests.plans import tiny_plan
from tests.vision_families import save_vision_family
from verl_ext.core.errors import UserError
from verl_ext.engines.base import Request, Sampling
from verl_ext.engines.torch import gpu, gpu_probe, invariant_rows
from verl_ext.engines.torch import model as engine_model
from verl_ext.engines.torch.gpu import matmul as matmuls
from verl_ext.engines.torch.gpu.sums import sum_rows
from verl_ext.engines.torch.invariant_experts import GroupedStack
from verl_ext.engines.torch.model import TorchModel
from verl_ext.engines.torch.paged_attention import PagedAttention, Tile
from verl_ext.engines.torch.token_choice import choose_tokens
from verl_ext.kernels.attention import AttentionOptions, Window, additive_mask
from verl_ext.models.adapters import Adapter

CPU = torch.device("cpu")
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
each_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    def dot(builder, left, right, total, *_):
        """The interpreter's own takes bfloat16 for integers, and calls a BLAS that rounds a tile's rows unequally."""
        left, right = (builder.cast_impl(part, tl.float32).data for part in (left, right))
        return TensorHandle(total.data + np.einsum("ik,kj->ij", left, right), tl.float32)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(gpu, "uses_triton", lambda device: True)
    monkeypatch.setattr(gpu_probe, "_SIZE", 3)
    monkeypatch.setattr(engine_model, "_PROBE_PROMPTS", [[5, 6, 7], [5, 4]])
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_near(found, expected, tolerance):
    assert (found.float() - expected).abs().max() <= tolerance * expected.abs().max()


@each_dtype
def test_a_matmul_is_right_and_a_row_ignores_its_place(dtype, tolerance):
    rows, stack = torch.randn(150, 100).to(dtype), torch.randn(4, 70, 100).to(dtype)
    together = matmuls.matmul(rows, stack[0])
    assert_near(together, rows.float() @ stack[0].float().T, tolerance)
    assert all(
        torch.equal(matmuls.matmul(rows[part], stack[0]), together[part]) for part in (slice(77, 78), slice(3, 90))
    )
    one_by_one = [matmuls.matmul(part, matrix) for part, matrix in zip(rows.split([1, 0, 140, 9]), stack, strict=True)]
    assert torch.equal(matmuls.grouped_matmul(rows, stack, torch.tensor([0, 1, 1, 141, 150])), torch.cat(one_by_one))


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_take_adapters(transposed):
    base, down, up = torch.randn(2, 20, 30), torch.randn(2, 4, 30), torch.randn(2, 20, 4)
    stack = GroupedStack(base.mT.contiguous() if transposed else base, transposed, True, keep_base=True)
    for scale in (2.0, 0.5):
        stack.merge(Adapter(down=down, up=up, scale=scale, transposed=transposed))
    rows, merged = torch.randn(2, 30), base + 0.5 * up @ down
    assert_near(stack(rows, torch.arange(3)), (merged @ rows[..., None])[..., 0], 1e-5)


@each_dtype
def test_the_operations_along_rows_match_torchs(dtype, tolerance):
    rows, weight, bias = (torch.randn(size).to(dtype) + 1 for size in [(2, 3, 2500), 2500, 2500])
    assert_near(sum_rows(rows), rows.float().sum(-1), 1e-5)
    by_name = {
        "softmax": [-1],
        "log_softmax": [2],
        "rms_norm": [[2500], weight, 1e-3],
        "layer_norm": [[2500], weight, bias],
    }
    for name, arguments in by_name.items():
        expected = getattr(torch.nn.functional, name)(rows, *arguments).float()
        assert_near(invariant_rows.GPU_REPLACEMENTS[name](rows, *arguments), expected, tolerance)
    assert invariant_rows.GPU_REPLACEMENTS["topk"](torch.tensor([1.0, 2, 3, 2]), k=2).indices.tolist() == [2, 1]


@each_dtype
@pytest.mark.parametrize(
    "more",
    [{}, {"window": Window(70)}, {"window": Window(48, chunked=True)}, {"softcap": 2.0, "sinks": torch.arange(6.0)}],
)
def test_attention_is_right_and_a_token_ignores_its_pass_and_its_slots(dtype, tolerance, more):
    options, positions = AttentionOptions(0.2, **more), np.arange(140)
    parts = [torch.randn(140, heads, 24).to(dtype) for heads in (6, 2, 2)]
    earliest = options.window.earliest(positions[:, None]) if options.window else 0
    mask = additive_mask(torch.from_numpy((positions <= positions[:, None]) & (positions >= earliest)), torch.float32)
    expected = options.attend(*(part.float().transpose(0, 1)[None] for part in parts), mask)[0].transpose(0, 1)

    def attend(slots, asked):
        attention = PagedAttention(200, CPU, dtype, deterministic=True)
        attention._stored[None] = torch.full((200, 2, 2, 24), torch.nan, dtype=dtype)
        attention.prepare(slots.tolist(), [Tile(position, [position], slots) for position in asked])
        return attention.attend(None, *parts, options)[asked]

    asked = [0, 47, 48, 63, 64, 100, 139]
    assert_near(together := attend(positions, asked), expected[asked], tolerance)
    assert torch.equal(attend(np.random.default_rng(0).permutation(200)[:140], [139]), together[-1:])


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 5, "min_p": 0.01}, {"temperature": 0}])
def test_it_chooses_the_tokens_that_a_cpu_does(monkeypatch, options):
    logits, uniforms = 3 * torch.randn(3, 1000), [0.0, *torch.rand(58).tolist(), 1 - 2**-53]
    logits[0, :300] = logits[2, 700:] = -torch.inf
    found = choose_tokens(logits, [0, 1, 2] * 20, uniforms, sampling := Sampling(max_tokens=1, **options))
    monkeypatch.setattr(gpu, "uses_triton", lambda device: False)
    expected = choose_tokens(logits, [0, 1, 2] * 20, uniforms, sampling)
    assert [choice.token for choice in found] == [choice.token for choice in expected]
    assert [choice.log_prob for choice in found] == pytest.approx([choice.log_prob for choice in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((name, "float32") for name in ("gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_text")), ("qwen3_moe", "bfloat16")],
)
def test_a_family_matches_transformers_and_ignores_neighbours_and_the_cache(tmp_path, family, dtype):
    small = {"gpt2": {"n_embd": 64, "n_head": 2}, "deepseek_v3": SMALL | {"num_key_value_heads": 2}}.get(family, SMALL)
    engine = TorchModel(tiny_plan(save_family(tmp_path, family, **small), f"rollout.dtype={dtype}").engine)
    assert not engine.notes and not engine.invariance_problem
    engine.release_memory()
    engine.load_weights(weights_of(model := plain_model(tmp_path)))
    sampling = Sampling(max_tokens=2, temperature=TEMPERATURE)
    batch = [Request(id=str(n), prompt=[*range(4, 4 + n), 9], sampling=sampling, seed=n) for n in (1, 17)]
    together = complete(engine, batch)
    assert largest_gap(model, batch, together) < (1e-4 if dtype == "float32" else 0.1)
    assert together == complete(engine, batch[:1]) | complete(engine, batch[1:])


def test_the_probe_takes_the_claim_away_if_a_row_depends_on_its_place(model_folder, monkeypatch):
    """The fault is one bit in late rows, which the CPU's small probe would not reach."""
    right = matmuls.matmul

    def faulty(rows, weight):
        result = right(rows, weight)
        result[4:] = result[4:].nextafter(torch.tensor(torch.inf))
        return result

    monkeypatch.setattr(matmuls, "matmul", faulty)
    assert "on this GPU" in TorchModel(tiny_plan(model_folder()).engine).invariance_problem
    with pytest.raises(UserError, match="not batch-invariant for this model on this GPU"):
        TorchModel(tiny_plan(model_folder(), "trainer.deterministic=true").engine)


def test_a_recurrent_model_loses_the_claim_beside_a_package_of_tuned_kernels(tmp_path, monkeypatch):
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "package fla" in gpu_probe.find_gpu_problem(None, recurrent=True)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_images_get_their_attention_and_positions(tmp_path, family):
    trial = ImageTrial(save_vision_family(tmp_path, family))
    trial.requests = trial.requests[2:3]
    answers = trial.generate()
    assert (
        not trial.engine.notes and trial.gap(trial.plain(image_trial.plain_model(trial.path), answers), answers) < 1e-4
    )
