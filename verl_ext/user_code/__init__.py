"""Users' functions: from files and as Python objects. Either kind travels to other processes and has a digest."""

from collections.abc import Iterable

from verl_ext.user_code.files import UserFile, describe
from verl_ext.user_code.objects import OBJECT, UserObject
from verl_ext.user_code.reads import Reads, reads_of

__all__ = ["OBJECT", "Reads", "UserCode", "UserFile", "UserObject", "describe", "reads_by"]

UserCode = UserFile | UserObject


def reads_by(codes: Iterable[object], *recordings: str) -> Reads:
    """What those of them that are files have read while this process loaded them, and in the named recordings."""
    files = [code for code in codes if isinstance(code, UserFile)]
    return reads_of([*(file.path for file in files), *recordings], (t for file in files for t in file.sources.values()))
