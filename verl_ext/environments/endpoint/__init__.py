"""An endpoint like OpenAI's, through which an agent's own client talks to the policy.

`server.py` routes each request to its episode. `chat_completions.py` and `responses.py` translate the two APIs.
"""

from verl_ext.environments.endpoint.server import Endpoint

__all__ = ["Endpoint"]
