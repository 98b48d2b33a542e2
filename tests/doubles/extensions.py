"""A training method, a trainer option, an environment type and asynchronous tools, all added on the public API."""

import asyncio
import json

import async_world
import trainwright as tw
from trainwright_calc_chain import CalcChain


class PreferenceStage(tw.Stage):
    beta: float = 0.1

    def problems(self):
        if self.beta <= 0:
            yield "beta", "must be above 0"
        yield from super().problems()


class StagedTrainer(tw.InnerTrainer):
    """Trains nothing, and saves what it was asked to do in each stage."""

    name = "staged"
    methods = {"grpo": tw.GrpoStage, "dpo": PreferenceStage}
    max_stages = 3

    def job_options(self, limits):
        return {"trainer.dropout": tw.Option(0.0, high=0.5)}

    def prepare(self, model):
        pass

    async def train(self, training, adapter):
        asked = []
        for stage in training.stages():
            items = [item for step in range(stage.settings.steps) for item in await stage.items(step)]
            for step in range(stage.settings.steps):
                stage.record(step, 0.5, {}, tokens=10, tool_errors=0)
            prompts = [item["prompt"] for item in items]
            dropout = stage.recipe.options["trainer.dropout"]
            asked.append({**stage.stage.model_dump(), "prompts": prompts, "dropout": dropout})
        adapter.mkdir()
        (adapter / "skill").write_text("60")
        (adapter / "asked.json").write_text(json.dumps(asked))


class _TableRollout(tw.RolloutState):
    def __init__(self, item):
        self.item = item
        self.calls = 0

    async def call_tool(self, name, arguments):
        await asyncio.sleep(0)
        self.calls += 1
        return str(self.item["answer"])

    async def score(self, rollout):
        return {"correct": float(rollout.answer == self.item["answer"]), "calls": float(self.calls)}


class _TableEnvironment(tw.Environment):
    tools = tuple(map(tw.Tool.of, CalcChain.tools))
    rubric = ("correct", "calls")

    def __init__(self, rows):
        self.rows = rows

    async def make_task(self, seed, progress):
        prompt, answer = self.rows[seed % len(self.rows)]
        return {"prompt": prompt, "answer": answer}

    async def start_rollout(self, item):
        return _TableRollout(item)


class Table(tw.EnvironmentType):
    """An environment that is a list of questions and answers. It has no code, and so needs no sandbox."""

    name = "table"
    code_file = "items.json"
    blank = "[]"

    def instructions(self, tools):
        return "## items.json\n\nList pairs of a question and its answer."

    def open(self, files, *, unsafe_no_sandbox, scratch=None):
        rows = json.loads(files[self.code_file])
        if not rows:
            raise tw.EnvironmentFault("make_task", "the list is empty", 1)
        return _TableEnvironment(rows)


class AsyncBoxes(tw.WorldFamily):
    name = "async_boxes"
    world = async_world
    levels = tw.four_levels("Teach the model to look in the box.", calls=(1, 1, 1, 1))
    system_prompt = "Answer with what is in the box."


@tw.hookimpl
def register_task_families(register):
    register(AsyncBoxes)


@tw.hookimpl
def register_inner_trainers(register):
    register(StagedTrainer)


@tw.hookimpl
def register_environments(register):
    register(Table)
