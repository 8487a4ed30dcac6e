"""The process that runs one local program. It forks; the child confines itself and becomes the program.

The supervisor waits for whichever comes first: the program's end, a limit, or its owner's hanging up. Meanwhile the
kernel asks it about each fork and each signal of the program. It then kills all that is left, and reports to its owner.

This file runs in a bare interpreter, with the `job` that `local.py` has built. It imports the standard library alone,
and does without `pathlib` and `contextlib`, because each import adds to the cost of every program.
"""
# ruff: noqa: PTH102, PTH106, PTH108, PTH116, PTH123, PTH208

from __future__ import annotations

import ctypes
import errno
import os
import resource
import select
import struct
import sys
import time
from importlib.machinery import PathFinder

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    import signal
    import socket
    from typing import Any
else:  # The modules that wrap these two take as long to import as the interpreter takes to start.
    import _signal as signal
    import _socket as socket

INTERRUPTED = "interrupted"
"""The report if a signal from outside may have ended the program, as when a scheduler signals the whole job."""
WALL_TIME_FACTOR = 3
"""However long a program has waited for a core, it is stopped after this many times its limit."""
_MIB = 2**20
_CHECK_EVERY_S = 0.05
_MAX_OPEN_FILES, _MAX_FILES, _STACK_BYTES = 256, 4096, 64 * _MIB
_SCRIPT = "main.py"

# From the kernel's headers
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 36, 38
_CAPABILITY_VERSION_3 = 0x20080522
_SECCOMP_SET_MODE_FILTER, _SECCOMP_NEW_LISTENER, _SECCOMP_CONTINUE = 1, 8, 1
_SECCOMP_RECEIVE, _SECCOMP_SEND = 0xC0502100, 0xC0182101
_SECCOMP_QUESTION = struct.Struct("=Q8xi12xq40x")  # its id, the call's number, and the call's first argument
_SECCOMP_ANSWER = struct.Struct("=QqiI")  # the question's id, a return value, an error, and flags
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: Any) -> int:
    """Call libc, and raise `OSError` if that fails."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    if (result := getattr(_libc, function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


class Supervisor:
    """Holds a running program to its limits. All its processes are in one group, which they cannot leave."""

    def __init__(self, job: dict[str, Any], pid: int, listener: int) -> None:
        self._job, self._pid, self._listener = job, pid, listener
        self._started = 0
        """How many processes and threads the program has started."""
        self._began = time.monotonic()
        self._waited_s = 0.0

    def watch(self, owner: int) -> str:
        """Wait for the program, and return its exit status or the limit that it exceeded."""
        child_ended, wake_up = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        events = select.poll()
        for descriptor in (owner, child_ended, self._listener):
            events.register(descriptor, select.POLLIN)
        next_check = self._began + _CHECK_EVERY_S
        # WNOWAIT leaves the process unreaped, so that its id still names the group when that is killed.
        while not (end := os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            for descriptor, event in events.poll(1000 * _CHECK_EVERY_S):
                if descriptor == owner:
                    return INTERRUPTED
                if descriptor == child_ended:
                    os.read(child_ended, 4096)
                elif event & select.POLLIN:
                    self._answer_kernel()
            if time.monotonic() >= next_check:
                if exceeded := self._exceeded_limit():
                    return exceeded
                next_check = time.monotonic() + _CHECK_EVERY_S
        if signal.sigpending() & set(self._job["stop_signals"]):
            return INTERRUPTED
        if self._wrote_too_much():
            return "output"
        return str(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    def _answer_kernel(self) -> None:
        """Allow or refuse the fork or the signal that a process of the program is waiting with."""
        question = ctypes.create_string_buffer(_SECCOMP_QUESTION.size)
        try:
            _call("ioctl", self._listener, _SECCOMP_RECEIVE, question)
            identifier, call, argument = _SECCOMP_QUESTION.unpack(question.raw)
            if call in self._job["seccomp"]["signal_calls"]:
                target = ctypes.c_int(argument).value
                error = 0 if target in (0, -self._pid) or self._is_ours(target) else errno.EPERM
            else:
                self._started += 1
                error = 0 if self._started <= self._job["max_processes"] else errno.EAGAIN
            answer = _SECCOMP_ANSWER.pack(identifier, 0, -error, 0 if error else _SECCOMP_CONTINUE)
            _call("ioctl", self._listener, _SECCOMP_SEND, answer)
        except (FileNotFoundError, InterruptedError):  # that process has died meanwhile, or a signal came in between
            pass

    def _is_ours(self, pid: int) -> bool:
        try:
            return pid > 0 and os.getpgid(pid) == self._pid
        except OSError:
            return False

    def _exceeded_limit(self) -> str | None:
        pids = [self._pid]
        if self._started:
            pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and self._is_ours(int(name))]
        # A busy machine must not fail a right program, so the longest time that a thread was kept waiting is deducted.
        threads = [f"/proc/{pid}/task/{thread}" for pid in pids for thread in _entries(f"/proc/{pid}/task")]
        self._waited_s = max([self._waited_s, *(_second_number(f"{thread}/schedstat") / 1e9 for thread in threads)])
        elapsed_s, limit_s = time.monotonic() - self._began, self._job["timeout_s"]
        if elapsed_s - self._waited_s > limit_s or elapsed_s > WALL_TIME_FACTOR * limit_s:
            return "time"
        resident_pages = sum(_second_number(f"/proc/{pid}/statm") for pid in pids)
        if resident_pages * resource.getpagesize() > self._job["memory_limit_mb"] * _MIB:
            return "memory"
        return "output" if self._wrote_too_much() else None

    def _wrote_too_much(self) -> bool:
        sizes = os.fstat(1).st_size, os.fstat(2).st_size, _folder_bytes(self._job["folder"])
        return max(sizes) > self._job["max_output_mb"] * _MIB


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # the process has ended
        return []


def _second_number(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return int(file.read().split()[1])
    except (OSError, IndexError):  # the process has ended
        return 0


def _folder_bytes(root: str) -> float:
    """Return the size of the files below `root`. It is infinite if they are too many, or cannot be listed."""
    device = os.stat(root).st_dev
    folders, total, count = [root], 0, 0
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if (count := count + 1) > _MAX_FILES:
                        return float("inf")
                    if (status := entry.stat(follow_symlinks=False)).st_dev != device:  # a package is mounted here
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        total += status.st_size
        except (FileNotFoundError, NotADirectoryError):  # the program has just removed it
            continue
        except OSError:
            return float("inf")
    return total


def _confine(job: dict[str, Any], supervisor: socket.socket) -> None:
    """Give up, for good, all that a program may not do. The last step hands the supervisor the kernel's questions."""
    os.setsid()
    _call("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # so that it may open its own /dev/stdin
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if job["readable"] is not None:
        _restrict_files(job)
    _call("capset", struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), bytes(24))  # root keeps no capability
    limits = {
        resource.RLIMIT_AS: job["memory_limit_mb"] * _MIB,
        resource.RLIMIT_FSIZE: job["max_output_mb"] * _MIB + 1,  # one byte more shows that the limit was exceeded
        resource.RLIMIT_CPU: int(WALL_TIME_FACTOR * job["timeout_s"]) + 2,  # in case the supervisor is killed
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_STACK: _STACK_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        if (hard := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
            limit = min(limit, hard)
        resource.setrlimit(kind, (limit, limit))
    instructions = ctypes.create_string_buffer(program := job["seccomp"]["program"])
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    listener = _call("syscall", job["seccomp"]["seccomp_call"], _SECCOMP_SET_MODE_FILTER, _SECCOMP_NEW_LISTENER, header)
    supervisor.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
    supervisor.close()
    os.close(listener)


def _restrict_files(job: dict[str, Any]) -> None:
    """Use Landlock to deny every access to files but those that the job lists, and to its folder."""
    try:
        version = _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    except OSError:
        sys.exit("this kernel has no Landlock, or it is switched off")
    everything = 2 ** {1: 13, 2: 14}.get(version, 15) - 1  # later versions know more kinds of access
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("=Q", everything), 8, 0)
    for paths, access in (
        (job["readable"], _READ_FILE | _EXECUTE),
        (filter(os.path.isdir, job["listable"]), _READ_DIR),
        (job["devices"], _READ_FILE | _WRITE_FILE),
        ([job["folder"]], everything),
    ):
        for path in paths:
            descriptor = os.open(path, os.O_PATH)
            _call("syscall", _LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, descriptor), 0)
            os.close(descriptor)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


class _Finder(PathFinder):
    """Finds the program's modules. It passes over those that cannot be read, and seeds the global random numbers."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = super().find_spec(name, path, target)
        if not (spec and spec.origin):
            return spec
        try:
            os.close(os.open(spec.origin, os.O_RDONLY))
        except PermissionError:  # Libraries try optional imports, and expect an `ImportError`.
            return None
        if name in ("random", "numpy.random"):
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                module.seed(0)

            spec.loader.exec_module = execute_and_seed
        return spec


def _run_as_script(job: dict[str, Any]) -> None:
    """Run the program in this interpreter, as `python main.py` would, with its random numbers seeded."""
    import site

    for number in job["stop_signals"]:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    site.setquit()  # `exit()`
    with open(_SCRIPT, "wb") as file:
        file.write(code := job["code"])
    sys.argv = [_SCRIPT]
    sys.path.append("")
    script = sys.modules["__main__"] = type(sys)("__main__")
    script.__file__ = _SCRIPT
    sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
    try:
        exec(compile(code, _SCRIPT, "exec", dont_inherit=True), vars(script))
    except Exception as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this function's frame
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _kill_all(pid: int) -> None:
    """Kill the program's processes, and wait for them. Orphans among them have become children of this one."""
    try:
        os.kill(pid, signal.SIGKILL)
        os.killpg(pid, signal.SIGKILL)
    except ProcessLookupError:  # it had not made its group yet
        pass
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass


def _remove(folder: str) -> None:
    try:
        os.unlink(f"{folder}/{_SCRIPT}")
        os.rmdir(folder)
    except OSError:  # The program has left files. These commands cope with any depth and any modes.
        os.spawnlp(os.P_WAIT, "chmod", "chmod", "-R", "-f", "u+rwx", folder)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", folder)


def _main(job: dict[str, Any], owner: int) -> None:
    needs_folder = job["readable"] is not None  # bubblewrap has mounted one
    if needs_folder:
        os.mkdir(job["folder"], 0o700)
    os.chdir(job["folder"])
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # closes this process's memory and descriptors in /proc
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        os.close(owner)
        ours.close()
        _confine(job, theirs)
        return _run_as_script(job)
    theirs.close()
    try:
        report = ""  # If the child cannot confine itself, the owner looks for the reason in the errors.
        for _, _, descriptor in ours.recvmsg(1, socket.CMSG_SPACE(4))[1]:
            report = Supervisor(job, pid, *struct.unpack("i", descriptor)).watch(owner)
    finally:
        _kill_all(pid)
        if needs_folder:
            _remove(job["folder"])
    os.write(owner, report.encode())
    os._exit(0)


if __name__ == "__main__":
    _main(globals()["job"], owner=int(sys.argv[2]))
