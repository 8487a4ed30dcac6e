"""`python -m tests.two_nodes DASHBOARD_PORT`: a Ray cluster of two nodes on loopback, until it is terminated.

`ray start --address` refuses to run in the mode that keeps Ray on loopback.
"""

import os
import signal
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", "start it within private_environment()"
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "give it the HOME from there"
    node = {"num_cpus": 2, "object_store_memory": 200_000_000, "dashboard_agent_listen_port": 0}
    head = node | {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": int(sys.argv[1])}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(**node, temp_dir=str(Path.home()))  # in a shared one, each would delete the other's job files
    sys.stdout.write(f"ready at {cluster.address}\n")
    sys.stdout.flush()
    signal.pause()
