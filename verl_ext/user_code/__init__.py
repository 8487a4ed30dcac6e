"""Users' functions, given as files or as Python objects.

Both kinds can be sent to other processes, and both have a digest, by which a resume notices that they have changed.
"""

from collections.abc import Iterable

from verl_ext.user_code.files import UserFile
from verl_ext.user_code.objects import OBJECT_SCHEME, UserObject
from verl_ext.user_code.reads import Reads, reads_of
from verl_ext.user_code.tracebacks import describe

__all__ = ["OBJECT_SCHEME", "Reads", "UserCode", "UserFile", "UserObject", "describe", "reads_by"]

UserCode = UserFile | UserObject


def reads_by(codes: Iterable[object], *recordings: str) -> Reads:
    """Return what the `UserFile`s among `codes` read when this process loaded them.

    `recordings` names further `recording_reads` blocks to include, such as a reward's trial call.
    """
    files = [code for code in codes if isinstance(code, UserFile)]
    texts = [text for file in files for text in file.sources.values()]
    return reads_of([*(file.path for file in files), *recordings], texts)
