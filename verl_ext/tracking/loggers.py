"""The backends of `trainer.logger`: a JSONL file, TensorBoard, Weights & Biases, MLflow and SwanLab.

Each backend's library is imported only when it is asked for.
"""

import importlib.util
import io
import json
import logging
import os
import queue
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from verl_ext.checkpoint.ownership import put_aside
from verl_ext.config.settings import TrackingSettings
from verl_ext.system.durable import append_durably, write_atomically
from verl_ext.tracking.history import is_finite, read_steps

_CLOSE_TIMEOUT_S = 60
_MAX_UNSENT_STEPS = 10_000
Entry = tuple[int, dict[str, float]]
"""A step and its metrics."""


class Client(Protocol):
    """One logging backend. It is built from the settings and the last step to keep, which is None for a new run."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Writes an event file in the run folder."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._events: Any = event_pb2
        self._record_writer = RecordWriter
        # We append the records ourselves, because TensorBoard's writer thread dies for good on a full disk.
        self._path = settings.run_dir / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._path.parent.mkdir(exist_ok=True)
        self._add(file_version="brain.Event:2")
        # A START event makes readers drop what earlier files hold from its step on.
        purge_step = 0 if resumed_step is None else resumed_step + 1
        self._add(step=purge_step, session_log={"status": self._events.SessionLog.START})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]})

    def close(self) -> None:
        """Do nothing, since each event is already on the disk."""

    def _add(self, **fields: Any) -> None:
        record = io.BytesIO()
        self._record_writer(record).write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        append_durably(self._path, record.getvalue())


class Wandb:
    """Logs to Weights & Biases. The run's id is kept in the run folder, so a resume continues the same run."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        id_file = settings.run_dir / "wandb_run_id.txt"
        if resumed_step is None or not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8))
        self._run = wandb.init(
            project=settings.project_name,
            name=settings.experiment_name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=settings.run_dir,
            config=settings.config,
            settings=wandb.Settings(
                console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
            ),
        )
        # wandb's step counter cannot go back to a checkpoint's step, so curves use our `step` metric as their axis.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    """Logs to MLflow. The run's id is kept in the run folder, so a resume continues the same run."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        # The default number of retries waits minutes for a dead server.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._entities = mlflow.entities
        self._client = mlflow.MlflowClient(
            os.environ.get("MLFLOW_TRACKING_URI") or (settings.run_dir / "mlruns").as_uri()
        )
        id_file = settings.run_dir / "mlflow_run_id.txt"
        if resumed_step is not None and id_file.exists():
            self._id = id_file.read_text().strip()
            self._client.update_run(self._id, status="RUNNING")
            return
        known = self._client.get_experiment_by_name(settings.project_name)
        experiment = known.experiment_id if known else self._client.create_experiment(settings.project_name)
        self._id = self._client.create_run(experiment, run_name=settings.experiment_name).info.run_id
        write_atomically(id_file, self._id)
        params = [self._entities.Param(self._name(key), str(value)) for key, value in settings.config.items()]
        self._client.log_batch(self._id, params=params)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now_ms = int(time.time() * 1000)
        points = [self._entities.Metric(self._name(name), value, now_ms, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=points)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    @staticmethod
    def _name(name: str) -> str:
        """Rewrite a name for MLflow, which allows few characters and requires a normalised relative path.

        For example, "val-core/../acc/mean@32" becomes "val-core/_/acc/mean_at_32".
        """
        name = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
        return "/".join(part.strip(".") or "_" for part in name.split("/"))


class Swanlab:
    """Logs to SwanLab."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        import swanlab

        probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        # SwanLab keeps the first value that it gets for a step, so a resumed run starts a new SwanLab run.
        start = partial(
            swanlab.init,
            project=settings.project_name,
            name=settings.experiment_name + ("" if resumed_step is None else f"-from-{resumed_step}"),
            log_dir=str(settings.run_dir / "swanlog"),
            config=settings.config,
            settings=swanlab.Settings(
                probe=swanlab.Settings.Probe(**probes), terminal=swanlab.Settings.Terminal(proxy_type="none")
            ),
        )
        with ThreadPoolExecutor(1) as thread:  # on the main thread, SwanLab would install a handler for Ctrl-C
            self._run = thread.submit(start).result()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def close(self) -> None:
        self._run.finish()


class File:
    """Writes verl's JSONL file, at the path that verl's environment variables give."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
        self._path = Path(
            os.environ.get("VERL_FILE_LOGGER_PATH")
            or root / settings.project_name / f"{settings.experiment_name}.jsonl"
        )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if resumed_step is None and self._path.exists() and self._path.stat().st_size:
            # The file is outside the run folder, so it may belong to another run. Rename it rather than overwrite it.
            put_aside(self._path, "earlier")
        kept = []
        if resumed_step is not None:
            kept = [row for row in read_steps(self._path) if row["step"] <= resumed_step]
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        append_durably(self._path, f"{json.dumps({'step': step, 'data': metrics})}\n".encode())

    def close(self) -> None:
        """Do nothing, since each line is already on the disk."""


CLIENTS: dict[str, Callable[[TrackingSettings, int | None], Client]] = {
    "file": File,
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "mlflow": Mlflow,
    "swanlab": Swanlab,
}


def missing_loggers(loggers: Iterable[str]) -> list[str]:
    """Return a message for each logger in `trainer.logger` whose library is not installed."""
    specs = {name: importlib.util.find_spec(name) for name in loggers if name in CLIENTS.keys() - {"file"}}
    return [
        f"trainer.logger asks for {name}, which is not installed. Run: pip install 'verl-ext[{name}]'"
        for name, spec in specs.items()
        if spec is None or spec.origin is None  # a plain folder of that name, such as wandb/, has no origin
    ]


class BackgroundLogger:
    """Feeds one backend from its own thread, so that neither its errors nor its delays reach training.

    After a failure, the unsent steps are kept, and the next attempt sends them through a new client. `log`
    never waits. `close` waits for the thread to send what is left, for a limited time.
    """

    def __init__(
        self, name: str, settings: TrackingSettings, resumed_step: int | None, warn: Callable[[str, str], None]
    ) -> None:
        self._name = name
        self._settings = settings
        self._sent_step = resumed_step
        self._warn = warn
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._unsent: deque[Entry] = deque(maxlen=_MAX_UNSENT_STEPS)
        self._client: Client | None = None
        self._send()  # connect on this thread, since the backend may ask the user to log in
        self._thread = threading.Thread(target=self._feed, name=f"logger-{name}", daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._queue.put((step, {name: value for name, value in metrics.items() if is_finite(value)}))

    def close(self) -> None:
        self._queue.put(None)  # ends the thread
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self._report_failure(f"no answer within {_CLOSE_TIMEOUT_S} s")

    def _feed(self) -> None:
        while entry := self._queue.get():
            self._unsent.append(entry)
            if self._queue.empty():  # an attempt can be slow, so the steps that queued up meanwhile share one
                self._send()
        if self._unsent:
            self._send()
        self._disconnect()

    def _send(self) -> None:
        is_new_client = self._client is None
        try:
            client = self._client = self._client or CLIENTS[self._name](self._settings, self._sent_step)
            while self._unsent:
                try:
                    client.log(*self._unsent[0])
                except Exception:
                    if not is_new_client or len(self._unsent) == 1:
                        raise
                    # If a new client refuses this step but takes the next, the step itself is at fault. Drop it.
                    client.log(*self._unsent[1])
                    self._unsent.popleft()
                self._sent_step = self._unsent.popleft()[0]
        except Exception as error:
            self._report_failure(f"{type(error).__name__}: {error}")
            self._disconnect()

    def _disconnect(self) -> None:
        client = self._client
        self._client = None
        try:
            if client:
                client.close()
        except Exception as error:
            self._report_failure(f"{type(error).__name__}: {error}")

    def _report_failure(self, cause: str) -> None:
        """Warn once for each outage: the warning's key changes only after a step has been sent."""
        advice = "It is tried again at each step. Training goes on, and metrics.jsonl has every step."
        self._warn(f"logger_{self._name}_{self._sent_step}", f"The {self._name} logger failed ({cause}). {advice}")
