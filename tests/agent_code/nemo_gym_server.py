"""NeMo Gym's counter example, with a tool that the tiny model can call and a verifier that rows can make fail."""

import sys

from fastapi import Request
from nemo_gym.judge import JudgeError
from resources_servers.example_session_state_mgmt import app as example

from recipes.nemo_gym_server.serve import serve


class Server(example.StatefulCounterResourcesServer):
    def setup_webserver(self):
        app = super().setup_webserver()
        app.post("/count")(self.count)
        return app

    async def count(self, request: Request, body: dict):
        if body["by"] == 5:
            raise ValueError("too many")
        await self.increment_counter(request, example.IncrementCounterRequest(count=body["by"]))
        return await self.get_counter_value(request)

    async def verify(self, request: Request, body: example.StatefulCounterVerifyRequest):
        if body.expected_count < 0:
            raise {-1: JudgeError, -2: ConnectionRefusedError, -3: ValueError}[body.expected_count]("no verdict")
        verdict = await super().verify(request, body)
        outputs = sum(item.type == "function_call_output" for item in body.response.output)
        total = (await self.get_counter_value(request)).count
        return verdict.model_dump() | {"total": total, "outputs": outputs, "verify_time": 0.1, "sentiment": 1}


serve(Server, int(sys.argv[1]))
