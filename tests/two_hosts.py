"""`unshare -rnpf --mount-proc python -m tests.two_hosts KEY=VALUE...`: a run on a Ray cluster of two hosts.

Each host is a network namespace with one link, to the other. Nothing else can be reached from either, and all their
processes end with this one.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from verl_ext.runtime.ray.session import private_environment

HEAD, OTHER = "10.0.0.1", "10.0.0.2"


def connect_another_host():
    """Return what goes before a command that is to run there."""
    holder = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; sleep infinity"], stdout=subprocess.PIPE)
    holder.stdout.readline()
    there = ["nsenter", "-t", str(holder.pid), "-n"]
    subprocess.run(shlex.split(f"ip link add name here type veth peer name there netns {holder.pid}"), check=True)
    for prefix, link, address in (([], "here", HEAD), (there, "there", OTHER)):
        for step in ("link set dev lo up", f"address add {address}/24 dev {link}", f"link set dev {link} up"):
            subprocess.run([*prefix, "ip", *step.split()], check=True)
    return there


def main(settings):
    assert os.getpid() == 1, "start it within unshare"
    there = connect_another_host()
    with private_environment() as home:
        os.environ |= {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": f"{HEAD}:6379"}
        start = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=2", "--object-store-memory=200000000"]
        head = [*start, "--head", "--include-dashboard=false", f"--node-ip-address={HEAD}", f"--temp-dir={home}/a"]
        other = [*there, *start, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", f"--temp-dir={home}/b"]
        for command in (head, other):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return subprocess.run([sys.executable, "-m", "recipes.dapo", *settings], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
