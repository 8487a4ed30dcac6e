"""TensorBoard, Weights & Biases, MLflow and SwanLab, through their own clients, each imported only when asked for."""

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
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from verl_ext.checkpoint.ownership import put_aside
from verl_ext.config.settings import TrackingSettings
from verl_ext.system.durable import append_durably, write_atomically
from verl_ext.tracking.history import is_finite, read_steps

_CLOSE_TIMEOUT_S = 60
_MOST_UNSENT = 10_000
_FAILURES_BEFORE_RECONNECTING = 2
Entry = tuple[int, dict[str, float]]


class Client(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._events: Any = event_pb2
        self._framing = RecordWriter
        # TensorBoard's own writer gives up for good at a full disk.
        self._path = settings.run_dir / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._path.parent.mkdir(exist_ok=True)
        self._add(file_version="brain.Event:2")
        # A START event makes readers forget what earlier files hold from its step on.
        purge_step = 0 if resumed_step is None else resumed_step + 1
        self._add(step=purge_step, session_log={"status": self._events.SessionLog.START})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]})

    def close(self) -> None:
        """Each event is on the disk already."""

    def _add(self, **fields: Any) -> None:
        record = io.BytesIO()
        self._framing(record).write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        append_durably(self._path, record.getvalue())


class Wandb:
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
        # wandb's own counter cannot go back to a checkpoint's step, so curves get an axis of ours.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes for a dead server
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
        now = int(time.time() * 1000)
        points = [self._entities.Metric(self._name(name), value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=points)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    @staticmethod
    def _name(name: str) -> str:
        """MLflow takes few signs in a name, and wants it to be a tidy relative path."""
        name = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
        return "/".join(part.strip(".") or "_" for part in name.split("/"))


class Swanlab:
    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        import swanlab

        probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        # It keeps the first value that it gets for a step, so a resumed run begins a curve of its own.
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
        with ThreadPoolExecutor(1) as thread:  # on the main thread, it would take Ctrl-C over
            self._run = thread.submit(start).result()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def close(self) -> None:
        self._run.finish()


class File:
    """verl's JSONL file, at the place that its variables name."""

    def __init__(self, settings: TrackingSettings, resumed_step: int | None) -> None:
        root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
        self._path = Path(
            os.environ.get("VERL_FILE_LOGGER_PATH")
            or root / settings.project_name / f"{settings.experiment_name}.jsonl"
        )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if resumed_step is None and self._path.exists() and self._path.stat().st_size:
            put_aside(self._path, "earlier")  # it lies outside the run folder, so it may well be another run's
        kept = [] if resumed_step is None else [row for row in read_steps(self._path) if row["step"] <= resumed_step]
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        append_durably(self._path, f"{json.dumps({'step': step, 'data': metrics})}\n".encode())

    def close(self) -> None:
        """Each line is on the disk already."""


CLIENTS: dict[str, Callable[[TrackingSettings, int | None], Client]] = {
    "file": File,
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "mlflow": Mlflow,
    "swanlab": Swanlab,
}


def missing_loggers(loggers: Iterable[str]) -> list[str]:
    """A message for each logger in `trainer.logger` whose client is not installed."""
    specs = {name: importlib.util.find_spec(name) for name in loggers if name in CLIENTS.keys() - {"file"}}
    return [
        f"trainer.logger asks for {name}, which is not installed. Run: pip install 'verl-ext[{name}]'"
        for name, spec in specs.items()
        if spec is None or spec.origin is None  # a mere folder of that name, such as wandb/, has no origin
    ]


class Logger:
    """Feeds one client from a thread of its own, so that neither its errors nor its delays reach training.

    Steps that cannot be sent wait for the next attempt. A client that keeps failing is replaced by a new one.
    """

    def __init__(
        self, name: str, settings: TrackingSettings, resumed_step: int | None, warn: Callable[[str, str], None]
    ) -> None:
        self._name, self._settings, self._sent_step, self._warn = name, settings, resumed_step, warn
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._unsent: deque[Entry] = deque(maxlen=_MOST_UNSENT)
        self._client: Client | None = None
        self._failures = 0
        """In a row."""
        with self._guard():
            self._connect()  # on this thread, since it may ask the user to log in
        self._thread = threading.Thread(target=self._feed, name=f"logger-{name}", daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._queue.put((step, {name: value for name, value in metrics.items() if is_finite(value)}))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self._complain(f"no answer within {_CLOSE_TIMEOUT_S} s")

    def _feed(self) -> None:
        while entry := self._queue.get():
            self._unsent.append(entry)
            if self._queue.empty():  # an attempt can take long, so steps that came meanwhile share the next
                self._send()
        if self._unsent:
            self._send()
        with self._guard():
            if self._client:
                self._client.close()

    def _send(self) -> None:
        with self._guard():
            if self._client and self._failures >= _FAILURES_BEFORE_RECONNECTING:
                broken, self._client = self._client, None
                with suppress(Exception):
                    broken.close()
            client = self._client or self._connect()
            while self._unsent:
                self._send_oldest(client)
                self._failures = 0

    def _send_oldest(self, client: Client) -> None:
        """If a new client refuses it too, but takes the next, the fault is that entry's, and it is given up."""
        try:
            client.log(*self._unsent[0])
        except Exception:
            if self._failures <= _FAILURES_BEFORE_RECONNECTING or len(self._unsent) == 1:
                raise
            client.log(*self._unsent[1])
            self._unsent.popleft()
        self._sent_step = self._unsent.popleft()[0]

    def _connect(self) -> Client:
        self._client = CLIENTS[self._name](self._settings, self._sent_step)
        return self._client

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures += 1
            self._complain(f"{type(error).__name__}: {error}")

    def _complain(self, cause: str) -> None:
        """Once for each outage."""
        advice = "It is tried again at each step. Training goes on, and metrics.jsonl has every step."
        self._warn(f"logger_{self._name}_{self._sent_step}", f"The {self._name} logger failed ({cause}). {advice}")
