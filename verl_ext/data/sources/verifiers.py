"""The tasks of a verifiers taskset, named `verifiers://ID`, or with settings `verifiers://ID?split=test`."""

import json
from itertools import islice

from verl_ext.compat.verifiers import require_package
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators
from verl_ext.data.readers.json_files import JsonRecord, table_of_records
from verl_ext.data.sources.base import EXAMINED_ROWS, SourceContext, StoredSource, TaskSource


def open_verifiers(entry: str, context: SourceContext) -> list[TaskSource]:
    require_package()
    from verl_ext.compat.verifiers.tasksets import loading, open_taskset, row_of

    with loading(entry), Generators(0):  # A taskset may draw or shuffle its tasks.
        taskset = open_taskset(entry)
        rows = [row_of(task, entry) for task in islice(taskset, None if taskset.bounded else EXAMINED_ROWS)]
    if not rows:
        raise UserError(f"{entry} has no tasks. Check its settings.")
    if not taskset.bounded:
        context.notes.append(f"{entry} never ends, so its first {len(rows):,} tasks are used.")
    records = (JsonRecord(number, json.dumps(row), row) for number, row in enumerate(rows, 1))
    return [StoredSource(table_of_records(entry, records, "task"))]
