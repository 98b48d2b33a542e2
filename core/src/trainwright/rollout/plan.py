"""Decides which items a stage of a job trains on and how they are rewarded, whichever trainer runs the job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .digest import derive_seed
from .environment import Environment, Scored, play
from .loop import Call, Example, Rules
from .messages import Policy
from .tools import Parameter, Tool


@dataclass(frozen=True)
class Plan:
    """The rules, rubric weights, seed and length of one stage."""

    rules: Rules
    weights: Mapping[str, float]
    seed: int
    steps: int
    groups: int
    """The number of items in each step. All rollouts of one group attempt the same item."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Plan:
        """Rebuild a plan from the result of `dataclasses.asdict`."""
        rules = dict(data["rules"])
        rules["tools"] = tuple(
            Tool(tool["name"], tool["description"], tuple(Parameter(**fields) for fields in tool["parameters"]))
            for tool in rules["tools"]
        )
        if example := rules["example"]:
            calls = tuple(Call(**call) for call in example["calls"])
            rules["example"] = Example(example["prompt"], calls, example["answer"])
        rules["choices"] = tuple(rules.get("choices", ()))
        return cls(**{**data, "rules": Rules(**rules)})

    async def item(self, environment: Environment, index: int) -> dict[str, Any]:
        """Return the item of the group at `index`. A trainer that samples ahead may ask for one past the last step."""
        step, group = divmod(index, self.groups)
        progress = min(1.0, step / max(1, self.steps - 1))
        return await environment.make_task(derive_seed(self.seed, "task", step, group), progress)

    async def play(self, environment: Environment, item: Mapping[str, Any], policy: Policy) -> Scored:
        """Roll a policy out on an item under this plan's rules and weights."""
        return await play(environment, item, policy, self.rules, self.weights)
