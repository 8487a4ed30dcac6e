import verifiers.v1 as vf

__all__ = ["RunsCode"]


class Program(vf.Task[vf.TaskData]):
    @vf.reward
    async def passes(self, trace, runtime) -> float:
        return 0.0


class RunsCode(vf.Taskset[Program, vf.TasksetConfig]):
    def load(self):
        return [Program(vf.TaskData(prompt="write"))]
