"""The sandboxes on this machine. Both start `supervisor.py` for each program, and differ in how they hide files."""

import ctypes
import marshal
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, cast

import psutil

from verl_ext.processes.tree import kill_trees
from verl_ext.sandbox import supervisor
from verl_ext.sandbox.base import MIB, Limit, Limits, ProgramResult, SandboxError, encoded
from verl_ext.sandbox.files import DEVICES, VisibleFiles
from verl_ext.sandbox.seccomp import compile_filter
from verl_ext.sandbox.timeouts import note_timeout
from verl_ext.system.signals import STOP_SIGNALS, signals_blocked

_START_AND_END_S = 60.0
"""How long the supervisor may take beyond the program's own time."""
_ATTEMPTS = 3
_BOOTSTRAP = "import marshal, sys; code, job = marshal.loads(open(int(sys.argv[1]), 'rb').read()); exec(code)"
"""The supervisor arrives compiled, which is quicker, and means that this package need not be visible."""
_ADDR_NO_RANDOMIZE, _READ_PERSONALITY = 0x0040000, 0xFFFFFFFF
_libc = ctypes.CDLL(None, use_errno=True)


class LocalSandbox:
    """What the two local backends share. Its constructor raises `SandboxError` if a part is not installed."""

    name: str

    def __init__(self, limits: Limits, packages: Sequence[str]) -> None:
        self._limits = limits
        self._files = VisibleFiles.find(packages)
        self._supervisor = compile(Path(supervisor.__file__).read_text(), "<sandbox>", "exec")
        self._command = [str(self._files.python), "-S", "-P", "-c", _BOOTSTRAP]
        self._job: dict[str, Any] = {"stop_signals": list(map(int, STOP_SIGNALS)), "readable": None}
        self._job |= asdict(limits) | {"seccomp": asdict(compile_filter())}

    def run(self, code: str, stdin: str = "") -> ProgramResult:
        for _ in range(_ATTEMPTS):
            ending, stdout, stderr = self._supervise(code, stdin)
            if ending != supervisor.INTERRUPTED:
                break
        if ending.removeprefix("-").isdigit():
            return ProgramResult(stdout, stderr, int(ending))
        if ending == "time":
            note_timeout()
        if ending in ("time", "memory", "output"):
            return ProgramResult(stdout, stderr, None, cast(Limit, ending))
        raise SandboxError(ending or stderr.strip().rpartition("\n")[2][:300] or "its supervisor was killed")

    def _work_folder(self) -> str:
        raise NotImplementedError

    def _supervise(self, code: str, stdin: str) -> tuple[str, str, str]:
        """Run the program once. Return the supervisor's report on its end, its output and its errors."""
        folder = self._work_folder()
        with ExitStack() as stack:
            # The supervisor reports on this socket. If our end closes first, for any reason, it kills the program.
            ours, theirs = map(stack.enter_context, socket.socketpair())
            job = self._job | {"code": encoded(code), "folder": folder}
            contents = marshal.dumps((self._supervisor, job)), encoded(stdin), b"", b""
            job_file, input_file, output, errors = (stack.enter_context(_memory_file(data)) for data in contents)
            descriptors = job_file.fileno(), theirs.fileno()
            with signals_blocked(), _fixed_addresses():
                process = subprocess.Popen(
                    [*self._command, *(f"{descriptor:06}" for descriptor in descriptors)],
                    stdin=input_file,
                    stdout=output,
                    stderr=errors,
                    pass_fds=descriptors,
                    env=self._environment(folder),
                    cwd="/",
                    start_new_session=True,
                )
            theirs.close()
            ours.settimeout(supervisor.WALL_TIME_FACTOR * self._limits.timeout_s + _START_AND_END_S)
            try:
                ending = ours.recv(100).decode()
            except TimeoutError:
                kill_trees([psutil.Process(process.pid)])
                raise
            finally:
                ours.close()
                process.wait()
            return ending, self._text_of(output), self._text_of(errors)

    def _environment(self, folder: str) -> dict[str, str]:
        """Return all the variables that a program has. None of them is the user's."""
        python_folder = self._files.python.parent
        variables = {"PATH": "/usr/bin:/bin", "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8", "TZ": "UTC"}
        variables |= {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONNOUSERSITE": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, self._files.import_path))
        # Thread pools and malloc's arenas grow with the number of cores, and would use up the limits.
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")
        if "LD_LIBRARY_PATH" in os.environ:  # this Python may need it to find its own library
            variables["LD_LIBRARY_PATH"] = str(python_folder.with_name("lib"))
        return variables

    def _text_of(self, file: IO[bytes]) -> str:
        file.seek(0)
        return file.read(self._limits.max_output_mb * MIB).decode(errors="replace")


class Bubblewrap(LocalSandbox):
    """A `Sandbox` in namespaces of its own. The user's files, processes and network do not exist there."""

    name = "bubblewrap"

    def __init__(self, limits: Limits, packages: Sequence[str]) -> None:
        if not (bwrap := shutil.which("bwrap")):
            raise SandboxError("the command bwrap is not installed")
        super().__init__(limits, packages)
        isolation = ["--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent", "--hostname", "sandbox"]
        self._command = [bwrap, *isolation, *self._mounts(), "--", *self._command]

    def _work_folder(self) -> str:
        return "/tmp"

    def _mounts(self) -> Iterator[str]:
        yield from ("--tmpfs", "/tmp", "--proc", "/proc")
        for path in self._files.system:
            if path.is_symlink():
                yield from ("--symlink", str(path.readlink()), str(path))
            else:
                yield from ("--ro-bind", str(path), str(path))
        for path in self._files.hidden:
            yield from ("--tmpfs", str(path))
        for path in self._files.packages:
            yield from ("--ro-bind", str(path), str(path))
        for device in DEVICES:
            yield from ("--dev-bind", device, device)
        for number, stream in enumerate(("stdin", "stdout", "stderr")):
            yield from ("--symlink", f"/proc/self/fd/{number}", f"/dev/{stream}")
        yield from ("--symlink", "/tmp", "/dev/shm")  # for the locks of `multiprocessing`
        for read_only in (*self._files.hidden, "/proc", "/"):
            yield from ("--remount-ro", str(read_only))


class Landlock(LocalSandbox):
    """A `Sandbox` for machines without user namespaces. The user's files exist there, but cannot be opened."""

    name = "landlock"

    def __init__(self, limits: Limits, packages: Sequence[str]) -> None:
        super().__init__(limits, packages)
        files = self._files
        self._job["readable"] = list(map(str, files.without_hidden()))
        self._job["listable"] = list(map(str, [*files.system, *files.import_path]))  # an import lists its folders
        self._job["devices"] = DEVICES

    def _work_folder(self) -> str:
        return str(Path(tempfile.gettempdir(), f"verl-ext-sandbox-{secrets.token_hex(8)}"))


def _memory_file(content: bytes) -> IO[bytes]:
    """Return a file that lives in memory. Unlike a pipe, it needs no reader, and the limit on file size covers it."""
    close_on_exec = 1
    if (descriptor := _libc.memfd_create(b"sandbox", close_on_exec)) < 0:  # some builds of Python lack it in `os`
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = os.fdopen(descriptor, "r+b")
    file.write(content)
    file.seek(0)
    return file


@contextmanager
def _fixed_addresses() -> Iterator[None]:
    """Start processes without address randomisation, so that `<object at 0x7f...>` is the same in every run.

    Where the system forbids that, as Docker does by default, the calls fail and change nothing.
    """
    before = _libc.personality(_READ_PERSONALITY)
    _libc.personality(before | _ADDR_NO_RANDOMIZE)
    try:
        yield
    finally:
        _libc.personality(before)
