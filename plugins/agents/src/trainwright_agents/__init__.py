"""The agents `openai`, `reference` and `search`."""

from collections.abc import Callable

from trainwright import Agent, hookimpl
from trainwright_agents.endpoint import OpenAIAgent
from trainwright_agents.scripted import ReferenceAgent, SearchAgent

__all__ = ["OpenAIAgent", "ReferenceAgent", "SearchAgent", "register_agents"]


@hookimpl
def register_agents(register: Callable[[type[Agent]], None]) -> None:
    for agent in (OpenAIAgent, ReferenceAgent, SearchAgent):
        register(agent)
