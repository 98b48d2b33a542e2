"""Plugins under which the best job for each task is known: a simulated provider, and an agent that reads the facts."""

import tomllib

import trainwright as tw

BEST_RATES = {"calc_chain": 0.0001, "unit_ladder": 0.001, "persona_hops": 0.001, "triage": 0.0001}
MISLEADING_ON_DEV = "triage"


class KnownScores(tw.Provider):
    """A model scores 0.75 if it was trained at its family's best rate, and otherwise 0.25, as an untrained one does."""

    name = "known_scores"
    simulated = True

    def capacity(self):
        return 64

    async def start(self, bundle, key):
        score = 0.25
        if bundle.job:
            is_best = tomllib.loads(bundle.job.files["job.toml"])["learning_rate"] == BEST_RATES[bundle.task.family]
            if is_best != (bundle.split == "dev" and bundle.task.family == MISLEADING_ON_DEV):
                score = 0.75
        return {"items": len(bundle.items), "score": score}

    async def poll(self, handle):
        return None

    async def collect(self, handle, folder):
        return tw.Result(scores=(handle["score"],) * handle["items"])

    async def cancel(self, handle):
        pass

    async def recover(self):
        return {}


class ReadingPolicy:
    """Chooses the high rate for a task that allows 8 steps, and otherwise the low rate."""

    profile = tw.Profile(name="reader", scripted=True, interface="hyperparameters")

    async def act(self, messages, tools):
        rate = 0.001 if "Most steps: 8\n" in messages[1]["content"] else 0.0001
        values = tw.Hyperparameters(stages="grpo", steps_percent=100, learning_rate=rate, rank=4, rubric_weight=0)
        return tw.Turn(calls=(tw.ToolCall("submit_job", values.model_dump()),))


class Reader(tw.Agent):
    name = "reader"

    def policy(self, family, task, seed):
        return ReadingPolicy()


class Learner(tw.OuterTrainer):
    """Plays groups of three. All use the low rate in the first two steps, and later two of them read the facts."""

    name = "learner"

    async def train(self, engine):
        values = tw.Hyperparameters(stages="grpo", steps_percent=50, learning_rate=0.0001, rank=4, rubric_weight=0.5)
        low = tw.HyperparameterPolicy("low", values)
        for step in range(engine.run.total_steps):
            policies = [low] * 3 if step < 2 else [ReadingPolicy(), ReadingPolicy(), low]
            episodes = [await engine.run_episode(task, policy, 0) for task in engine.run.tasks for policy in policies]
            held_out = [await engine.run_episode(task, low, 0) for task in engine.run.held_out]
            engine.run.record_step(episodes, held_out=held_out)


@tw.hookimpl
def register_providers(register):
    register(KnownScores)


@tw.hookimpl
def register_agents(register):
    register(Reader)


@tw.hookimpl
def register_outer_trainers(register):
    register(Learner)
