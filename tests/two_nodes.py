"""`python -m tests.two_nodes DASHBOARD_PORT`: a Ray cluster of two nodes on loopback, until it is terminated.

SIGUSR1 kills the second node and adds another. `ray start --address` refuses to run in the mode that keeps Ray on
loopback.
"""

import os
import re
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.commands import Command
from verl_ext.runtime.ray.session import private_environment


@contextmanager
def two_nodes(log):
    """Yield the cluster's process, its address and its dashboard's."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dashboard = listener.getsockname()[1]
    with private_environment() as home:
        env = {"HOME": home, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        with Command([dashboard], log, "tests.two_nodes", env) as nodes:
            nodes.until(lambda: "ready at" in nodes.output)
            try:
                yield nodes, re.search(r"ready at (\S+)", nodes.output)[1], f"http://127.0.0.1:{dashboard}"
            finally:
                nodes.survey()
            assert nodes.listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def serve(dashboard_port):
    from ray.cluster_utils import Cluster

    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", "start it within private_environment()"
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "give it the HOME from there"
    node = {"num_cpus": 2, "object_store_memory": 200_000_000, "dashboard_agent_listen_port": 0}
    head = node | {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": dashboard_port}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    while True:
        # In a shared temporary folder, each node would delete the other's job files.
        second = cluster.add_node(**node, temp_dir=str(Path.home()))
        sys.stdout.write(f"ready at {cluster.address}\n")
        sys.stdout.flush()
        signal.pause()
        cluster.remove_node(second, allow_graceful=False)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
