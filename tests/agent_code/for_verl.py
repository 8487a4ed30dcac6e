from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


class Lookup(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self._open = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self._open[instance_id] = kwargs["create_kwargs"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        data = kwargs["agent_data"]
        data.extra_fields["notes"] = [data.messages[-1]["role"], len(self._open)]
        return ToolResponse(text=f"{self.config['prefix']} {self._open[instance_id]['code']}"), 0.5, {}

    async def release(self, instance_id, **kwargs):
        del self._open[instance_id]


@function_tool("count")
def _counting(by: int):
    """Count.

    Args:
        by: How far.
    """
    return {"by": by}, 0.25


def helper():
    """It has no decorator, and so is no tool."""
