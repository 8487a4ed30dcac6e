import json
import sys

import pytest
from transformers import dynamic_module_utils

from tests.tiny import save_tiny
from verl_ext.config.schema import Model
from verl_ext.errors import UserError
from verl_ext.models.loading import load_causal_lm

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(modules := tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    path = save_tiny(folder := tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(UserError, match="trust_remote_code"):
        load_causal_lm(path, Model(path=path), "auto")
    assert not list(modules.rglob("own.py"))
    assert type(load_causal_lm(path, Model(path=path, trust_remote_code=True), "auto")).__name__ == "OwnModel"
