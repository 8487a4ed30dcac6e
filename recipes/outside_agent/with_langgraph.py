"""A LangGraph agent, as LangChain's `create_agent` builds it."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


GRAPH = create_agent(ChatOpenAI(model="any"), tools=[add], system_prompt="Answer with a number.")


def answer(question: str) -> str:
    return GRAPH.invoke({"messages": [("user", question)]})["messages"][-1].text
