"""Reading a model's reply: its thinking, its text and its tool calls, in the format of the model's family.

`formats.py` lists the formats, and `detection.py` finds the one that a chat template writes.
"""

from verl_ext.environments.calls.base import Call, CallFormat, ParsedReply, RawReply, Schemas
from verl_ext.environments.calls.formats import FORMATS

__all__ = ["FORMATS", "Call", "CallFormat", "ParsedReply", "RawReply", "Schemas"]
