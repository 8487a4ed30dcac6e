"""The system calls that a local program may make. libseccomp turns their names into a filter for this processor.

Whatever is not listed fails, so a call that a later kernel adds is refused too. The filter closes what Landlock leaves
open: sockets of every kind, signals to other processes, and changes to a file's mode, owner or times.
"""

import ctypes
import errno
import fcntl
import os
import socket
import tempfile
import termios
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from verl_ext.sandbox.base import SandboxError

_ALLOWED = (
    # Files. The backend decides which can be opened.
    "read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 sendfile flock "
    "stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64 "
    "getcwd chdir fchdir umask creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat "
    "ftruncate fsync fdatasync fadvise64 "
    # Memory
    "brk mmap munmap mremap mprotect madvise msync mbind membarrier "
    # Waiting, and the two ends of a socket pair
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 futex pause "
    "nanosleep clock_nanosleep sched_yield wait4 waitid restart_syscall "
    "sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt "
    # The process itself
    "execve exit exit_group arch_prctl set_tid_address set_robust_list rseq capget capset "
    "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack "
    "alarm setitimer getitimer getrlimit setrlimit getrusage times sched_getaffinity "
    "getpid gettid getppid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups "
    # The machine
    "clock_gettime clock_getres gettimeofday time getrandom getcpu uname sysinfo"
)
_FORBIDDEN = "socket setsid setpgid chmod fchmod fchmodat chown fchown fchownat utimensat symlink symlinkat truncate"
"""These fail as "not permitted". All others fail as "not implemented", after which libc tries an older call."""
_SIGNAL_CALLS = ("kill", "tkill", "tgkill")
_IOCTLS = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD)
_FCNTLS = "F_DUPFD F_DUPFD_CLOEXEC F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW"
"""`F_SETOWN` is left out, since it sends signals to any process."""
_PRCTLS = (3, 4, 15, 16, 38)  # PR_{GET,SET}_DUMPABLE, PR_{SET,GET}_NAME and PR_SET_NO_NEW_PRIVS
_NAMESPACES_OR_OTHER_PARENT = 0x7E028000  # every CLONE_NEW* flag of `clone`, and CLONE_PARENT

# From <seccomp.h>
_ALLOW, _ASK_SUPERVISOR, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_MASKED_EQUAL = 7
_INT = 0xFFFFFFFF


class _Condition(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


class _Rule(NamedTuple):
    action: int
    call: str
    conditions: tuple[_Condition, ...] = ()


@dataclass(frozen=True)
class SeccompFilter:
    """A compiled filter, with the numbers of the system calls that the supervisor must know."""

    program: bytes
    seccomp_call: int
    signal_calls: tuple[int, ...]


@cache
def compile_filter() -> SeccompFilter:
    """Raises `SandboxError` if libseccomp is missing or too old."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise SandboxError("libseccomp is not installed") from None

    def number(call: str) -> int:
        return library.seccomp_syscall_resolve_name(call.encode())

    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.ENOSYS))
    try:
        for action, call, conditions in _rules():
            if number(call) < 0:  # this processor lacks the call, as Arm lacks `open`
                continue
            array = (_Condition * len(conditions))(*conditions)
            if library.seccomp_rule_add_array(context, action, number(call), len(conditions), array):
                raise SandboxError(f"libseccomp refused the rule for {call}; it needs version 2.5 and Linux 5.5")
        with tempfile.TemporaryFile() as file:
            if library.seccomp_export_bpf(context, file.fileno()):
                raise SandboxError("libseccomp could not compile the filter")
            file.seek(0)
            return SeccompFilter(file.read(), number("seccomp"), tuple(map(number, _SIGNAL_CALLS)))
    finally:
        library.seccomp_release(context)


def _rules() -> Iterator[_Rule]:
    yield from (_Rule(_ALLOW, call) for call in _ALLOWED.split())
    yield from (_Rule(_FAIL_WITH | errno.EPERM, call) for call in _FORBIDDEN.split())
    # The supervisor counts new processes and threads, and checks where a signal goes.
    yield from (_Rule(_ASK_SUPERVISOR, call) for call in ("fork", "vfork", *_SIGNAL_CALLS))
    yield _Rule(_ASK_SUPERVISOR, "clone", (_argument(0, 0, mask=_NAMESPACES_OR_OTHER_PARENT),))
    # Before Linux 6.2, Landlock lets a file be emptied by opening it for reading with O_TRUNC.
    for call, flags in (("open", 1), ("openat", 2)):
        yield _Rule(_ALLOW, call, (_argument(flags, 0, mask=os.O_TRUNC),))
        for mode in (os.O_WRONLY, os.O_RDWR):
            yield _Rule(_ALLOW, call, (_argument(flags, os.O_TRUNC | mode, mask=os.O_TRUNC | os.O_ACCMODE),))
    # asyncio needs a socket pair. One of datagrams could also send to other sockets.
    yield _Rule(_ALLOW, "socketpair", (_argument(0, socket.AF_UNIX), _argument(1, socket.SOCK_STREAM, mask=0xF)))
    yield _Rule(_ALLOW, "prlimit64", (_argument(0, 0),))  # 0 is the caller itself
    yield from (_Rule(_ALLOW, "ioctl", (_argument(1, request),)) for request in _IOCTLS)
    yield from (_Rule(_ALLOW, "fcntl", (_argument(1, getattr(fcntl, name)),)) for name in _FCNTLS.split())
    yield from (_Rule(_ALLOW, "prctl", (_argument(0, option),)) for option in _PRCTLS)


def _argument(position: int, value: int, mask: int = _INT) -> _Condition:
    """Return the condition that the argument at `position`, under `mask`, equals `value`."""
    return _Condition(position, _MASKED_EQUAL, mask, value)
