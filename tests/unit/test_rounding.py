import pytest
import torch

from verl_ext.kernels.rounding import add_rounded, offset_master_weights, round_stochastically


@pytest.fixture(scope="module")
def published():
    return (0.1 * torch.randn(1200, 1000, generator=torch.Generator().manual_seed(0))).bfloat16().float()


@pytest.fixture(scope="module")
def update(published):
    return 1e-6 * torch.randn(published.shape, generator=torch.Generator().manual_seed(1)).sign()


def share_that_arrives(rounded, published, update):
    return ((rounded.double() - published) * update).sum().item() / update.double().square().sum().item()


def test_an_update_of_a_millionth_arrives_whole_on_average(published, update):
    master = published.clone()
    offset_master_weights(master, first_row=0)
    assert torch.equal(master.bfloat16(), published.bfloat16()) and not torch.equal(master, published)
    assert share_that_arrives((published + update).bfloat16(), published, update) < 0.01
    for rounded in (
        (master + update).bfloat16(),
        round_stochastically(published + update, torch.bfloat16),
        add_rounded(published.bfloat16(), update),
    ):
        assert share_that_arrives(rounded, published, update) == pytest.approx(1, abs=0.06)


def test_shards_round_as_the_whole_tensor_does(published, update):
    values = published + 100 * update
    shards = [
        round_stochastically(values[rows], torch.bfloat16, rows.start) for rows in (slice(0, 1100), slice(1100, None))
    ]
    assert torch.equal(torch.cat(shards), round_stochastically(values, torch.bfloat16))
    assert round_stochastically(values[:0], torch.bfloat16, 1200).shape == (0, 1000)


def test_values_that_bfloat16_holds_stay_as_they_are():
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)  # zeros, subnormals and infinities too
    rounded = round_stochastically(values.float(), torch.bfloat16)
    torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)


def test_weights_off_the_grid_get_no_offset_and_float32_is_untouched(published, update):
    values = published + update
    master = values.clone()
    offset_master_weights(master, first_row=0)
    assert torch.equal(master[values != values.bfloat16()], values[values != values.bfloat16()])
    assert round_stochastically(values, torch.float32) is values
    assert torch.equal(add_rounded(published, update), values)
