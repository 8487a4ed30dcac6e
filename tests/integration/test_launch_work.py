"""A launch does each expensive thing once."""

from collections import Counter

from transformers import AutoTokenizer

from tests.plans import tiny_plan
from tests.tiny import save_tiny, tiny_tokenizer
from verl_ext.checkpoint import names
from verl_ext.learner import building
from verl_ext.learner.ranks import Ranks


def test_a_local_run_loads_its_tokenizer_once_and_the_next_run_sees_changed_files(lab, tmp_path, monkeypatch):
    loads, load = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda path, **more: loads.append(path) or load(path, **more))
    settings = f"model.path={save_tiny(tmp_path)}", "trainer.total_training_steps=1"
    lab.run(*settings)
    assert loads == [str(tmp_path)]
    tiny_tokenizer("{{ messages[0].content }} so:").save_pretrained(tmp_path)
    run_dir = lab.run(*settings)
    assert len(loads) == 2
    assert lab.workers.replicas.workers[0].call._tokenizer.chat_template.endswith("so:")
    assert (run_dir / "global_step_1" / names.DESCRIPTION / "chat_template.jinja").read_text().endswith("so:")


def test_the_learner_copies_each_weight_out_of_its_file_once(model_folder, monkeypatch):
    copies, load = Counter(), building.load_in_parts

    def counting(settings):
        model, values = load(settings)
        return model, lambda parameter: copies.update([parameter]) or values(parameter)

    monkeypatch.setattr(building, "load_in_parts", counting)
    settings = tiny_plan(model_folder()).learner
    network = building.build_policy(settings, Ranks(settings.mesh))
    assert [copies[parameter] for parameter in network.parameters()] == [1] * 20
