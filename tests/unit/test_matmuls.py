import pytest
import torch

from verl_ext.kernels.cpu import matmuls

LAYOUTS = {
    "dense": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "with gaps": lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2],
    "one row repeated": lambda matrix: matrix[:1].expand_as(matrix),
}


def matrices(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "inner", "columns"), [(37, 19, 50), (1, 19, 50), (37, 1, 50), (37, 19, 1), (3, 0, 5)])
def test_matmuls_match_float64(each_product_library, monkeypatch, layout, rows, inner, columns):
    monkeypatch.setattr(matmuls, "ROWS_PER_ADD", 16)
    left, right, total, bias = matrices((rows, inner), (inner, columns), (rows, columns), (columns,))
    left, right = LAYOUTS[layout](left), LAYOUTS[layout](right)
    exact = (left.double() @ right.double()).float()
    expected = [exact, exact[None] + bias, total + exact]
    matmuls.add_matmul(total, left, right)
    torch.testing.assert_close(
        [matmuls.matmul(left, right), matmuls.linear(left[None], right.T, bias), total], expected
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_onednn_gives_the_same_bits_wherever_the_operands_lie(onednn_products, threads):
    def moved(matrix, offset):
        return torch.empty(matrix.numel() + offset)[offset:].view_as(matrix).copy_(matrix)

    torch.set_num_threads(threads)
    left, right = matrices((70, 5000), (5000, 90))
    expected = matmuls.matmul(left, right)
    assert all(torch.equal(matmuls.matmul(moved(left, at), moved(right, at)), expected) for at in (1, 4, 8, 16))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_use_torchs_matmul(onednn_products, dtype):
    left, right = matrices((5, 40), (40, 7), dtype=dtype)
    assert torch.equal(matmuls.matmul(left, right), left @ right)


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [("AMD EPYC 9B45", "AVX512", True), ("AMD EPYC 7B13", "AVX2", False), ("Intel Xeon Gold 6230", "AVX512", False)],
)
def test_onednn_is_chosen_where_mkl_leaves_the_wide_vectors_unused(monkeypatch, name, capability, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    assert matmuls.prefers_onednn.__wrapped__() is expected
