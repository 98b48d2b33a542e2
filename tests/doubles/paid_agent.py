"""An episode with a paid agent, which the fault-injection tests play in their own process or as a program."""

import asyncio
from collections import Counter

import trainwright as tw
from stand_ins import SUBMIT, edit, reach_stage

TURNS = [
    edit("steps = 8", "steps = 4"),
    ("run_experiment", {}),
    ("get_results", {}),
    edit("steps = 4", "steps = 6"),
    SUBMIT,
]
USD_A_TURN = 0.01
REWARD = "reward.weights={validation=0.35, job_quality=0.6}"
"""`train_speed` is left out, since no two runs take exactly the same time."""


class PaidAgent:
    """Runs one experiment and submits another job. Each turn reaches the stage "turn" while its call is under way."""

    profile = tw.Profile(name="paid", model="large", workspace="starter")

    async def act(self, messages, tools):
        number = Counter(message["role"] for message in messages)["assistant"]
        tw.check_budget()
        reach_stage("turn")
        tw.charge(10, 1, USD_A_TURN)
        return tw.Turn(calls=(tw.ToolCall(*TURNS[number]),))


async def play(*overrides):
    """Play the episode, or continue it if the home has it, and return its record."""
    async with tw.Engine(tw.load_settings(overrides=[REWARD, *overrides])) as engine:
        return await engine.run_episode(engine.task(), PaidAgent(), 0, key="the episode")


if __name__ == "__main__":
    asyncio.run(play())
