"""verifiers' environments as the user's episode function, which `agent.function=verifiers` asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from verl_ext.compat.verifiers import SCHEME, require_package
from verl_ext.core.redaction import without_known_secrets
from verl_ext.user_code.digests import json_digest
from verl_ext.user_code.objects import UserObject


class VerifiersFunction(UserObject):
    """Builds the environments of some `verifiers://` entries in the process that loads it, once for all its forks."""

    def __init__(self, entries: list[str], config: dict[str, Any]) -> None:
        require_package()
        super().__init__(partial(_player, entries, config))
        # The entries are left out: the data's fingerprint covers those of training, and the others may change.
        self.digest = self.digest_with_secrets = json_digest([SCHEME, without_known_secrets(config)])

    def __str__(self) -> str:
        return SCHEME

    def load(self) -> Callable[..., Any]:
        return super().load()()


def _player(entries: list[str], config: dict[str, Any]) -> Callable[..., Any]:
    from verl_ext.compat.verifiers.episodes import EpisodePlayer

    return EpisodePlayer(entries, config)
