"""The task of each training draw."""

from dataclasses import dataclass

from verl_ext.checkpoint.record import Record
from verl_ext.core.progress import OpenDraw
from verl_ext.core.task import Task
from verl_ext.data.curriculum import DropCounts
from verl_ext.data.loader import Loader
from verl_ext.data.stream import TaskStream


@dataclass(frozen=True)
class TrainingTasks:
    """Loads the training stream's tasks. In a replay, each comes with its line of the `record`."""

    loader: Loader
    stream: TaskStream
    record: Record | None
    has_checkpoints_data: bool
    """Whether the rows are those that the checkpoint was trained on."""

    async def of_draw(self, draw: int, drop_counts: DropCounts | None) -> Task:
        task = await self.loader.task(self.stream, draw, drop_counts)
        return self.record.for_training(task) if self.record else task

    async def of_open_draw(self, open_draw: OpenDraw) -> Task:
        """Return the task that a checkpoint's open draw had. By now, a curriculum might give the draw another row."""
        if not self.has_checkpoints_data:
            return await self.of_draw(open_draw.draw, None)
        return await self.loader.task_of_row(self.stream, open_draw.draw, open_draw.row)
