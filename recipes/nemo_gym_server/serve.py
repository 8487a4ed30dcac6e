"""Serves NeMo Gym's example of a counter on its own, without the agent and model servers that Gym would start."""

import argparse
from typing import Any


def serve(server_class: Any, port: int) -> None:
    """Serve a resources server that needs no settings and no other server, on loopback."""
    import uvicorn
    from nemo_gym.config_types import BaseServerConfig
    from nemo_gym.server_utils import ServerClient
    from omegaconf import OmegaConf

    address = {"host": "127.0.0.1", "port": port}
    config = server_class.model_fields["config"].annotation(name="resources", entrypoint="app.py", **address)
    no_peers = ServerClient(head_server_config=BaseServerConfig(**address), global_config_dict=OmegaConf.create())
    server = server_class(config=config, server_client=no_peers)
    app = server.setup_webserver()
    server.setup_exception_middleware(app)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    port = parser.parse_args().port
    from resources_servers.example_session_state_mgmt.app import StatefulCounterResourcesServer

    serve(StatefulCounterResourcesServer, port)
