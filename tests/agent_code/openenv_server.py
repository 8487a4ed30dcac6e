"""A real OpenEnv server whose environment has tools: `python openenv_server.py PORT SESSIONS [look]`."""

import base64
import sys
import time

import uvicorn
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Tally(MCPEnvironment):
    """Pays what is added, and is done at 5."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("tally")

        @tools.tool
        def count(by: int) -> int:
            """Add to the total."""
            if by < 0:
                raise ValueError("no going back")
            time.sleep(3 if by == 1000 else 0)
            self.total += by
            return self.total

        def look():
            """Show the row's image."""
            return ["Here:", Image(data=base64.b64decode(self.image.partition(",")[2]), format="png")]

        if "look" in sys.argv:
            tools.tool(look)
        super().__init__(tools)

    def reset(self, seed=None, question="", image=None):
        self.total, self.image = 0, image
        if image:
            return Observation(metadata={"screenshot": image})
        return Observation(metadata={"message": f"{len(question)} start {seed % 1000}"})

    async def step_async(self, action, **kwargs):
        before = getattr(self, "total", 0)
        observation = await super().step_async(action, **kwargs)
        if isinstance(action, CallToolAction):
            observation.reward, observation.done = self.total - before, self.total >= 5
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = create_fastapi_app(Tally, CallToolAction, CallToolObservation, max_concurrent_envs=int(sys.argv[2]))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", ws_ping_interval=1, ws_ping_timeout=1)
