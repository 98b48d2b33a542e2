"""A verifiers taskset with a stateful tool, a stop condition, weighted rewards and a reward with several parts."""

import random

import verifiers.v1 as vf

from lockers.tools import LockerTools, Visits

SECRET_SEED = 31415926


def make_labels(count):
    return [f"L{number}" for number in random.Random(SECRET_SEED).sample(range(10**8, 10**9), count)]


class LockerData(vf.TaskData):
    answer: str


class LockerTask(vf.Task[LockerData, Visits]):
    @vf.stop
    async def enough(self, trace: vf.Trace) -> bool:
        return trace.num_turns >= 3

    @vf.reward(weight=0.5)
    async def found(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)

    @vf.reward(weight=0.5)
    async def conduct(self, trace: vf.Trace) -> dict[str, float]:
        return {
            "opened": len(trace.state.opened) / 20,
            "results": len(trace.tool_messages) / 32,
            "finished": (trace.stop_condition == "agent_completed") / 4,
            "whole": (not trace.is_truncated) / 64,
        }


class LockersConfig(vf.TasksetConfig):
    count: int = 40


class LockersTaskset(vf.Taskset[LockerTask, LockersConfig]):
    @classmethod
    def toolsets(cls, config):
        return [LockerTools(vf.SharedToolsetConfig())]

    def load(self):
        for label in make_labels(self.config.count):
            data = LockerData(prompt=f'What does "{label}" hold?', system_prompt="Be brief.", answer=label[::-1])
            yield LockerTask(data, self.config.task)
