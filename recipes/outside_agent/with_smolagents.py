"""smolagents' tool-calling agent. Its `CodeAgent` would run the model's code outside the sandbox."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool


@tool
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b


AGENT = ToolCallingAgent([add], OpenAIModel("any"), max_steps=2, verbosity_level=LogLevel.OFF)


def answer(question: str) -> str:
    return str(AGENT.run(question))
