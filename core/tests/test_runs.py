"""Tests what a training run records, refuses and tells plugins, whichever outer trainer it uses."""

import asyncio
from importlib import metadata
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Repeater, Script, edit
from trainwright import testing
from trainwright.outer.metrics import step_metrics

TRAIN = ("train", "--outer", "repeater", "--provider", "simulator")
TWO_STEPS = ("outer.type=repeater", "provider.type=simulator", "outer.steps=2")


def test_a_steps_metrics_leave_out_episodes_without_a_reward():
    def episode(post, **changes):
        fields = {"reward": 0.0, "job_hash": "a", "terms": {"t": post or 0}, **changes}
        return testing.record(post).model_copy(update=fields)

    other_settings = tw.JobSettings(base_model="large", prime_rl={"trainer.optim.type": "sgd"})
    episodes = [
        episode(0.9),
        episode(0.5, cached=True),
        episode(None, job_hash="b", settings=other_settings),
        episode(None, status="invalid", settings=None, result=None),
        episode(None, status="infra_failed", reward=None, job_hash="c"),
    ]
    groups = [
        tw.Group(episode_ids=(), staleness=1, cut=1),
        tw.Group(episode_ids=(), staleness=2),
        tw.Group(episode_ids=(), staleness=3, cut=1, trained=False),
    ]
    assert step_metrics(episodes, groups) == pytest.approx(
        {
            "reward/t": 0.35,
            "validation_rate": 3 / 4,
            "job_success_rate": 2 / 3,
            "post": 0.7,
            "uplift": 0.3,
            "base_model/toy": 2 / 3,
            "base_model/large": 1 / 3,
            "prime_rl_share": 1 / 3,
            "distinct_jobs": 2,
            "cached_share": 1 / 3,
            "left_out": 3,
            "staleness_mean": 1.5,
            "staleness_max": 2,
        }
    )


async def test_an_episode_with_a_key_is_paid_for_once(lab):
    def agent_that_raises():
        return Script(KeyError())

    async with lab.engine() as engine:
        task = engine.task()
        with pytest.raises(KeyError):
            await engine.run_episode(task, agent_that_raises(), 0, key="k")

        # The second try submits a job, and is cancelled after the job has been trained.
        lab.hold("evaluate")
        agent = Script(edit("1e-05", "0.001"), SUBMIT)
        second_try = asyncio.create_task(engine.run_episode(task, agent, 0, key="k"))
        while not lab.arrivals("evaluate"):
            await asyncio.sleep(0.02)
        second_try.cancel()
    lab.release("evaluate")

    # Later tries finish that job or return its result, so they never call their agent.
    async with lab.engine() as engine:
        finished = await engine.run_episode(task, agent_that_raises(), 0, key="k")
        assert await engine.run_episode(task, agent_that_raises(), 0, key="k") == finished
    assert (finished.status, finished.error, finished.settings.learning_rate) == ("completed", None, 0.001)
    assert len(lab.arrivals("train")) == 1


@pytest.fixture
def with_checkpoints(monkeypatch):
    """Make the repeater save a checkpoint at each step, and accept a warm start."""
    record_step = tw.Run.record_step

    def save_and_record_step(run, episodes):
        step = len(run.steps) + 1
        with run.saving(step) as folder:
            (folder / "weights").touch()
        return record_step(run, episodes, checkpoint=run.checkpoint(step).path)

    monkeypatch.setattr(tw.Run, "record_step", save_and_record_step)
    monkeypatch.setattr(Repeater, "fixed_on_warm_start", ())


def test_a_warm_started_runs_history_ignores_later_steps_of_the_earlier_runs(lab, with_checkpoints):
    first = lab.json(*TRAIN, "--steps", 2)["id"]
    second = lab.json(*TRAIN, "--steps", 1, "--warm-start", "latest")["id"]
    lab.json("train", "--resume", first, "--steps", 3)
    assert lab.json("train", "--resume", second, "--steps", 2)["start"] == f"{first}:2"
    third = lab.json(*TRAIN, "--steps", 1, "--warm-start", f"{second}:1")
    history = [(first, 1), (first, 2), (second, 1), (third["id"], 1)]
    assert [(step["run"], step["step"]) for step in third["arc"]] == history

    _, printed, _ = lab.cli("show", third["id"])
    rows = [line.split() for line in printed.splitlines()[2:-1]]
    numbered_checkpoints = [(str(number), f"{run}:{step}") for number, (run, step) in enumerate(history, 1)]
    assert [(row[0], row[-1]) for row in rows] == numbered_checkpoints


@pytest.mark.parametrize(
    "name, message",
    [
        ("latest:2", "steps 0 to 1"),
        ("latest:-1", "steps 0 to 1"),
        ("latest:0", "no checkpoint of step 0"),
        ("other", "0 runs match"),
        ("./weak", "is not a checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_exist_is_refused(lab, with_checkpoints, name, message):
    lab.json(*TRAIN, "--steps", 1)
    assert message in lab.json("export", "agent", name, "out", code=1)["error"]
    assert not Path("out").exists()


def test_a_warm_start_is_refused_if_the_trainer_would_ignore_it(lab, with_checkpoints, monkeypatch):
    lab.json(*TRAIN, "--steps", 1)
    monkeypatch.setattr(Repeater, "fixed_on_warm_start", None)
    assert "cannot start from a checkpoint" in lab.json(*TRAIN, "--warm-start", "latest", code=2)["error"]


class Listener:
    """A plugin that records each call of a hook. The hooks that are named in `errors` then raise those errors."""

    def __init__(self, **errors):
        self.errors = errors
        self.hooks = []
        self.arguments = {}

    def record(self, hook, argument):
        self.hooks.append(hook)
        self.arguments.setdefault(hook, []).append(argument)
        if hook in self.errors:
            raise self.errors[hook]

    @tw.hookimpl
    def check_run(self, settings):
        self.record("check_run", settings)

    @tw.hookimpl
    def on_run_start(self, run):
        self.record("on_run_start", run)

    @tw.hookimpl
    def on_episode_end(self, episode):
        self.record("on_episode_end", episode)

    @tw.hookimpl
    def on_step_end(self, run, step):
        self.record("on_step_end", step)

    @tw.hookimpl
    def on_run_end(self, run):
        self.record("on_run_end", run)


HOOKS_OF_A_STEP = ["on_episode_end", "on_episode_end", "on_step_end"]
HOOKS_OF_A_RUN = ["check_run", "on_run_start", *HOOKS_OF_A_STEP, *HOOKS_OF_A_STEP, "on_run_end"]


async def train_with(lab, plugins, *overrides, resume=None):
    async with lab.engine(*TWO_STEPS, *overrides, registry=tw.Registry(plugins)) as engine:
        return await engine.train(resume)


async def test_a_plugin_is_told_about_the_run_and_each_episode_and_step(lab):
    listener = Listener()
    run = await train_with(lab, [listener])
    assert listener.hooks == HOOKS_OF_A_RUN
    arguments = listener.arguments
    assert arguments["check_run"][0].outer.steps == 2
    assert arguments["on_run_start"][0].id == arguments["on_run_end"][0].id == run["id"]
    assert [step.model_dump() for step in arguments["on_step_end"]] == run["steps"]
    episode_ids = {id for step in run["steps"] for id in step["episode_ids"]}
    assert {episode.id for episode in arguments["on_episode_end"]} == episode_ids


async def test_episodes_and_steps_are_stored_before_a_plugin_is_told(lab):
    was_stored = []

    class Reader:
        @tw.hookimpl
        def on_episode_end(self, episode):
            with tw.Archive(lab.home) as archive:
                stored = archive.episode(episode.id)
            was_stored.append(stored.status == "completed" and stored.reward == episode.reward)

        @tw.hookimpl
        def on_step_end(self, run, step):
            was_stored.append(run.steps[-1] == step)

    await train_with(lab, [Reader()])
    assert was_stored == [True] * 6


async def test_a_plugin_is_told_when_a_run_resumes(lab):
    run = await train_with(lab, [])
    listener = Listener()
    await train_with(lab, [listener], "outer.steps=3", resume=run["id"])
    assert listener.hooks == ["check_run", "on_run_start", *HOOKS_OF_A_STEP, "on_run_end"]
    assert listener.arguments["on_run_start"][0].id == run["id"]


async def test_a_plugin_is_told_about_a_step_again_when_its_held_out_score_arrives(lab, monkeypatch):
    async def train(trainer, engine):
        engine.run.record_step([])
        engine.run.record_held_out(1, [testing.record(0.5).model_copy(update={"reward": 0.25})])

    monkeypatch.setattr(Repeater, "train", train)
    listener = Listener()
    await train_with(lab, [listener])
    assert [(step.step, step.held_out_reward) for step in listener.arguments["on_step_end"]] == [(1, None), (1, 0.25)]


async def test_a_plugin_is_told_about_an_episode_without_a_reward_and_again_after_it_resumes(lab):
    listener = Listener()
    async with lab.engine("provider.type=simulator", registry=tw.Registry([listener])) as engine:
        failed = await engine.run_episode(engine.task(), Script(tw.InfrastructureFault("the endpoint is down")), 0)
        await engine.resume_episode(failed.id, Script(SUBMIT))
    reported = [(episode.id, episode.status) for episode in listener.arguments["on_episode_end"]]
    assert reported == [(failed.id, "infra_failed"), (failed.id, "completed")]


async def test_a_plugin_is_told_that_a_run_ended_even_after_an_error(lab, monkeypatch):
    async def train(trainer, engine):
        raise RuntimeError("the trainer crashed")

    monkeypatch.setattr(Repeater, "train", train)
    listener = Listener()
    with pytest.raises(RuntimeError, match="the trainer crashed"):
        await train_with(lab, [listener])
    assert listener.hooks == ["check_run", "on_run_start", "on_run_end"]


async def test_a_plugin_can_refuse_a_run_before_anything_is_spent(lab):
    listener = Listener(check_run=tw.ConfigError("this run cannot work"))
    with pytest.raises(tw.ConfigError, match="this run cannot work"):
        await train_with(lab, [listener], "provider.type=local")
    assert listener.hooks == ["check_run"]
    assert not lab.arrivals("baseline")
    with tw.Archive(lab.home) as archive:
        assert archive.runs() == []


async def test_an_event_hook_that_raises_causes_a_warning_and_does_not_end_the_run(lab, caplog):
    event_hooks = ("on_run_start", "on_episode_end", "on_step_end", "on_run_end")
    broken = Listener(**{hook: RuntimeError("a bug in the plugin") for hook in event_hooks})
    working = Listener()
    run = await train_with(lab, [broken, working])
    assert [step["episodes"] for step in run["steps"]] == [2, 2]
    assert broken.hooks == working.hooks == HOOKS_OF_A_RUN
    for hook in event_hooks:
        assert f"the plugin Listener failed in {hook}" in caplog.text


def test_a_wandb_project_without_the_wandb_plugin_is_refused_with_the_install_command(lab, monkeypatch):
    entry_points = metadata.entry_points

    def entry_points_without_wandb(**selection):
        return [point for point in entry_points(**selection) if point.value != "trainwright_wandb"]

    monkeypatch.setattr(metadata, "entry_points", entry_points_without_wandb)
    error = lab.json(*TRAIN, "--set", "outer.wandb_project=tests", code=2)["error"]
    assert "trainwright-wandb is not installed" in error
    assert "pip install ./plugins/wandb" in error


def test_a_run_resumes_if_its_task_file_is_named_by_another_path_but_not_with_another_task(lab):
    first = lab.json(*TRAIN, "--steps", 1, "--set", "outer.tasks=['task.toml']")
    resume = (*TRAIN, "--resume", "--steps", 2, "--set")
    assert "cannot change outer.tasks" in lab.json(*resume, "outer.tasks=['unit_ladder']", code=2)["error"]
    resumed = lab.json(*resume, f"outer.tasks=['{lab.folder / 'task.toml'}']")
    assert (resumed["id"], len(resumed["steps"])) == (first["id"], 2)


def test_a_run_that_began_before_its_level_allowed_sft_resumes_without_sft(lab, monkeypatch):
    family = tw.Registry().get("task_family", "meeting_slot")
    with monkeypatch.context() as patch:
        patch.setitem(family.levels, "tiny", family.levels["tiny"].model_copy(update={"methods": None}))
        first = lab.json(
            *TRAIN, "--steps", 1, "--set", "outer.tasks=['meeting_slot:tiny']", "--set", "inner.type=torch"
        )
    resumed = lab.json(
        *TRAIN, "--resume", "--steps", 2, "--set", "outer.tasks=['meeting_slot:tiny']", "--set", "inner.type=torch"
    )
    assert (resumed["id"], len(resumed["steps"])) == (first["id"], 2)
    with tw.Archive(lab.home) as archive:
        assert {archive.episode(id).task.methods for id in resumed["steps"][1]["episode_ids"]} == {("grpo",)}
