"""An agent of the openai-agents package, which uses the Responses API."""

from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


AGENT = Agent(name="Calculator", instructions="Answer with a number.", tools=[add], model="any")


async def answer(question: str) -> str:
    return (await Runner.run(AGENT, question, max_turns=3)).final_output
