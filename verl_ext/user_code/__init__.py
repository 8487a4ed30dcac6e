"""Users' functions: from files and as Python objects. Either kind travels to other processes and has a digest."""

from verl_ext.user_code.files import UserFile, describe
from verl_ext.user_code.objects import OBJECT, UserObject

__all__ = ["OBJECT", "UserCode", "UserFile", "UserObject", "describe"]

UserCode = UserFile | UserObject
