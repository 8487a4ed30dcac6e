import verifiers.v1 as vf

from tally.tools import Counter


class TaskSettings(vf.TaskConfig):
    has_tools: bool = False
    error: str = ""


class Count(vf.Task[vf.TaskData, vf.State, TaskSettings]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.ToolsetConfig())] if config.has_tools else []

    @vf.reward(weight=2)
    async def length(self, trace) -> float:
        if self.config.error:
            raise {"outage": ConnectionError, "bug": ValueError}[self.config.error]("a: ConnectionError: b")
        return len(trace.last_reply)

    @vf.metric
    async def turns(self, trace) -> float:
        return trace.num_turns


class Settings(vf.TasksetConfig):
    size: int = 4
    task: TaskSettings = TaskSettings()


class Tally(vf.Taskset[Count, Settings]):
    def load(self):
        for number in range(self.config.size):
            yield Count(vf.TaskData(system_prompt="be brief", prompt=f"count {number}"), self.config.task)
