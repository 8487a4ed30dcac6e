import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from verl_ext.core.errors import UserError
from verl_ext.core.private_api import private_attribute
from verl_ext.kernels.cpu import internals
from verl_ext.models.layers import experts_of


@pytest.mark.parametrize("renamed", ["_apply_gate", "has_gate", "is_transposed"])
def test_experts_that_lack_an_attribute_do_not_pass_for_a_dense_model(monkeypatch, renamed):
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=1))
    [experts] = experts_of(model).values()
    monkeypatch.delattr(experts if renamed in vars(experts) else type(experts), renamed)
    with pytest.raises(UserError, match=rf"Qwen3MoeExperts\.{renamed}, which transformers \S+ does not have"):
        experts_of(model)


def test_a_missing_operator_of_torch_is_an_error(monkeypatch):
    monkeypatch.setattr(internals, "_FLASH", "_no_such_operator")
    with pytest.raises(UserError, match=r"aten\._no_such_operator, which torch"):
        internals.flash_attention()


def test_a_missing_module_is_named():
    with pytest.raises(UserError, match=r"torch\._no_such_module\.name, which torch"):
        private_attribute("torch._no_such_module", "name", "torch")
