"""How the planner spends its time. Its jobs run on a pretend machine, whose speed and dev scores each test sets."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainwright as tw
from trainwright.json_lines import write_json_lines
from trainwright_improve import journal
from trainwright_improve.job_design import JobDesign
from trainwright_improve.planner import Planner
from trainwright_improve.scoring_time import ScoringTime

SECONDS_AN_ITEM = 0.05
TEST_ITEMS = 1000


class Machine:
    """Answers the planner's tool calls. `score` takes a job's stages, and returns a dev score or "collapsed"."""

    def __init__(self, task, seconds_a_step, score):
        self.task, self.seconds_a_step, self.score = task, seconds_a_step, score
        self.now = 0.0
        self.record = SimpleNamespace(experiments=[], path="episode", simulated=False)
        self.jobs = []
        self.submitted = None

    def monotonic(self):
        return self.now

    def reply(self, call):
        if call.name == "write_file" and call.arguments["path"] == "job.toml":
            self.stages = tomllib.loads(call.arguments["content"])["stage"]
        elif call.name == "run_experiment":
            self.train(self.stages)
            return json.dumps({"experiment": len(self.jobs)})
        elif call.name == "get_results":
            return json.dumps({"jobs_left": self.task.max_jobs - len(self.jobs), "tokens_left": self.task.token_budget})
        elif call.name == "submit_job":
            self.submitted = self.jobs[call.arguments["experiment"] - 1]
        return "Done."

    def train(self, stages):
        self.jobs.append(stages)
        steps = [min(stage["steps"], int(stage["max_seconds"] / self.seconds_a_step)) for stage in stages]
        items, score = self.task.eval_items, self.score(stages)
        self.now += steps[-1] * self.seconds_a_step + items * SECONDS_AN_ITEM

        folder = Path("episode/experiments", str(len(self.jobs)))
        folder.mkdir(parents=True, exist_ok=True)
        write_json_lines(folder / "metrics.jsonl", [{"seconds": n * self.seconds_a_step} for n in range(sum(steps))])
        if score == "collapsed":
            score = 0.0
            wrong = {"item": {"prompt": "?"}, "answer": "a", "stop_reason": "answer", "score": 0}
            write_json_lines(folder / "dev_eval.jsonl", [wrong] * items)
        result = tw.Result(scores=(score,) * items, eval_seconds=items * SECONDS_AN_ITEM)
        self.record.experiments.append(SimpleNamespace(result=result))


@pytest.fixture
def plan(lab, monkeypatch):
    """Return a function that lets the planner work on 1,600 labelled rows, and returns the machine afterwards."""
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"case {n},{'abcd'[n % 4]}\n" for n in range(1600)))

    async def plan(minutes, seconds_a_step, score=lambda stages: 0.5, spec="rows.csv"):
        async with lab.engine("inner.type=torch") as engine:
            task = engine.task(spec)
            limits = task.limits.model_copy(update={"train_seconds": 60 * minutes})
            task = task.model_copy(update={"max_jobs": 6, "limits": limits})
            design = await JobDesign.choose(engine, task)
        machine = Machine(task, seconds_a_step, score)
        monkeypatch.setattr(journal, "time", machine)
        decisions = journal.Journal(Path("journal.json"), 60 * minutes, began=0.0)
        scoring = ScoringTime(60 * minutes, TEST_ITEMS, SECONDS_AN_ITEM)
        planner = Planner(task, design, decisions, scoring, lambda: machine.record, print)
        reply = ""
        while machine.submitted is None:
            (call,) = (await planner.act([{"role": "tool", "content": reply}], ())).calls
            reply = machine.reply(call)
        return machine

    return plan


def methods(stages):
    return [stage["method"] for stage in stages]


async def test_a_slow_machine_gets_one_supervised_run_that_leaves_time_for_the_test_split(plan):
    machine = await plan(minutes=10, seconds_a_step=3)
    speed_test, main = machine.jobs
    assert methods(speed_test) == methods(main) == ["sft"]
    assert machine.submitted == main
    assert main[0]["max_seconds"] > 400
    assert machine.now + (TEST_ITEMS + machine.task.eval_items) * SECONDS_AN_ITEM < 600


async def test_a_fast_machine_first_tries_two_learning_rates_and_uses_the_better(plan):
    machine = await plan(30, 0.1, lambda stages: 0.6 if stages[0]["learning_rate"] < 0.0005 else 0.5)
    usual, lower, main = (job[0] for job in machine.jobs[1:4])
    assert usual["steps"] == lower["steps"] < main["steps"]
    assert main["learning_rate"] == lower["learning_rate"] < usual["learning_rate"]


@pytest.mark.parametrize(("after_grpo", "submitted"), [(0.9, ["sft", "grpo"]), (0.8, ["sft"]), (0.3, ["sft"])])
async def test_grpo_is_kept_only_if_it_raises_the_dev_score(plan, after_grpo, submitted):
    machine = await plan(30, 0.1, lambda stages: after_grpo if len(stages) == 2 else 0.8)
    assert methods(machine.jobs[-1]) == ["sft", "grpo"]
    assert methods(machine.submitted) == submitted
    assert machine.submitted[0] == machine.jobs[-1][0]


async def test_a_run_that_collapses_to_one_answer_is_repeated_at_a_lower_rate(plan):
    machine = await plan(20, 1, lambda stages: "collapsed" if stages[0]["learning_rate"] > 0.0005 else 0.7)
    assert machine.submitted[0]["learning_rate"] < machine.jobs[1][0]["learning_rate"]


async def test_a_task_that_allows_no_supervised_training_gets_grpo(plan):
    machine = await plan(10, 5, spec="calc_chain")
    assert {method for job in machine.jobs for method in methods(job)} == {"grpo"}


async def test_a_resumed_plan_asks_for_the_same_jobs_whatever_the_speed_is_now(plan):
    assert (await plan(10, seconds_a_step=3)).jobs[:2] == (await plan(10, seconds_a_step=0.1)).jobs[:2]
