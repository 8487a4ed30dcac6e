"""Building a taskset's environment, with defaults that keep it on this machine and run nothing that the model writes.

verifiers' own defaults are a shell for the model, in a cloud sandbox. Here the user must choose any such thing.
"""

import copy
import inspect
import sys
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import default_harness_id, env_config_type, load_environment, load_harness

from verl_ext.compat.verifiers import harness
from verl_ext.compat.verifiers.tasksets import taskset_settings
from verl_ext.compat.verl.keys import AGENT
from verl_ext.core.errors import UserError

_KEY = f"{AGENT}.verifiers_config"
_CHAT_HARNESS = "verl_ext_chat"
"""verifiers imports a harness by its id, which cannot have dots. So `harness.py` also goes by this name."""
_RUN_BEFORE_THE_MODEL = ("setup", "validate")


def build_environment(entry: str, config: dict[str, Any]) -> tuple[Any, str]:
    """Return the environment of an entry's taskset, and the name of the role that the policy plays in it."""
    if "taskset" in config:
        raise UserError(f"{_KEY} has a taskset. Give its settings with the data, as in verifiers://ID?split=test.")
    sys.modules[_CHAT_HARNESS] = harness
    config = copy.deepcopy(config) | {"taskset": taskset_settings(entry)}
    taskset_id = config["taskset"]["id"]
    config_type = env_config_type(taskset_id, config.get("id", ""))
    roles = {name: field.default for name, field in config_type.model_fields.items() if _is_role(field.default)}
    local_by_default = []
    for role, declared in roles.items():
        given = config.setdefault(role, {})
        if "runtime" not in given and "runtime" not in declared.model_fields_set:
            local_by_default.append(role)
            given["runtime"] = {"type": "subprocess"}
        has_harness = given.get("harness") or declared.harness or default_harness_id(taskset_id) != "bash"
        if not has_harness and given.get("runtime", {}).get("type") == "subprocess":
            given["harness"] = {"id": _CHAT_HARNESS}
    environment = load_environment(config_type.model_validate(config))
    for role in roles:
        _check_runtime(environment, role, role in local_by_default)
    return environment, _policy_role(environment, list(roles))


def _is_role(default: Any) -> bool:
    return isinstance(default, vf.AgentConfig)


def _check_runtime(environment: Any, role: str, is_default: bool) -> None:
    """Refuse a role whose harness or task would run the model's code outside a container."""
    runtime = getattr(environment.config, role).runtime
    if runtime.type != "subprocess":
        return
    task_class = environment.taskset.task_type()
    program = load_harness(environment.config.agent_harnesses()[role])
    fix = f"Choose a container, as in {_KEY}.{role}.runtime.type=docker."
    if program.EXECUTES_CODE or program.NEEDS_CONTAINER:
        raise UserError(f"The harness '{program.config.id}' runs what the model writes, and so needs a sandbox. {fix}")
    if task_class.NEEDS_CONTAINER:
        raise UserError(f"{task_class.__name__} needs a container. {fix}")
    if is_default and (methods := _methods_that_run_commands(task_class)):
        raise UserError(
            f"{task_class.__name__}.{methods[0]} runs commands, which may be the model's code. {fix} "
            "If it runs none of that, choose the type subprocess."
        )


def _methods_that_run_commands(task_class: type) -> list[str]:
    """Return the task's own methods that take a `runtime` once the model has written something."""
    return [
        name
        for name, method in inspect.getmembers(task_class, inspect.isfunction)
        if "runtime" in inspect.signature(method).parameters
        and method is not getattr(vf.Task, name, None)
        and name not in _RUN_BEFORE_THE_MODEL
    ]


def _policy_role(environment: Any, roles: list[str]) -> str:
    """Return the one role that has no model of its own. A judge's or a user's turns must not be trained on."""
    playing = [role for role in roles if getattr(environment.config, role).client is None]
    if len(playing) != 1:
        raise UserError(
            f"The policy plays exactly one role of an environment, and this one has: {', '.join(roles)}. Give each "
            f"other role a model, in {_KEY}.ROLE.model, .client.base_url and .client.api_key_var."
        )
    return playing[0]
