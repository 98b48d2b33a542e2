"""Episodes with a single job: the agent's tools, validation, reuse of results, budgets and the reward."""

import asyncio
import json
from pathlib import Path

import pytest

import trainwright as tw
from lab import TASK
from stand_ins import SUBMIT, Script, edit

BREAK_JOB = edit("group_size = 8", "group_size = 1")
FIX_JOB = edit("group_size = 1", "group_size = 8")
SIMULATED = "provider.type=simulator"


def hidden_transcripts(episode):
    return [json.loads(line) for line in Path(episode.path, "hidden_eval.jsonl").read_text().splitlines()]


async def test_an_episode_is_trained_scored_and_kept_in_a_readable_folder(lab):
    episode = await lab.episode(Script(("get_baseline_scores", {}), SUBMIT))
    folder = Path(episode.path)
    transcripts = hidden_transcripts(episode)
    right_answers = sum(transcript["answer"] == transcript["item"]["answer"] for transcript in transcripts)
    assert episode.status == "completed"
    assert episode.post == right_answers / 64 > episode.pre
    assert 0 < episode.uplift_ci[0] < episode.uplift == episode.post - episode.best_pre < episode.uplift_ci[1]
    assert episode.reward == pytest.approx(
        0.35 + 0.6 * episode.terms["job_quality"] + 0.05 * episode.terms["train_speed"]
    )
    assert json.loads((folder / "manifest.json").read_text())["reward"] == episode.reward
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 8
    assert all((folder / name).exists() for name in ("trajectory.jsonl", "workspace/job.toml", "job.log", "adapter"))
    assert episode.result.trained.sandbox
    shown_to_the_agent = (folder / "trajectory.jsonl").read_text()
    assert not any(transcript["item"]["prompt"] in shown_to_the_agent for transcript in transcripts)


async def test_uplift_is_measured_from_the_best_baseline_and_not_from_the_chosen_model(lab):
    (lab.folder / "task.toml").write_text(TASK.replace("}]", '}, { name = "strong", dialect = "compact" }]'))
    episode = await lab.episode(Script(edit("steps = 8", "steps = 2"), SUBMIT))
    assert episode.pre < episode.post < episode.best_pre
    assert episode.uplift == episode.post - episode.best_pre


async def test_problems_go_back_to_the_agent_and_cost_an_attempt(lab):
    policy = Script(BREAK_JOB, SUBMIT, FIX_JOB, SUBMIT)
    episode = await lab.episode(policy, SIMULATED)
    assert "Attempts left: 2" in policy.replies[1]
    assert "job.toml:4: group_size" in policy.replies[1]
    assert (episode.status, episode.attempts, episode.terms["validation"]) == ("completed", 2, 0.9)


async def test_an_episode_is_invalid_once_every_attempt_is_refused(lab):
    episode = await lab.episode(Script(BREAK_JOB, SUBMIT, SUBMIT, SUBMIT, FIX_JOB, SUBMIT), SIMULATED)
    assert (episode.status, episode.attempts, episode.reward, episode.post) == ("invalid", 3, 0, None)


async def test_a_blank_workspace_does_not_validate(lab):
    episode = await lab.episode(Script(SUBMIT, workspace="blank"), SIMULATED)
    assert episode.status == "invalid"


async def test_an_agent_that_calls_no_tool_is_reminded_twice_and_then_penalised(lab):
    policy = Script()
    episode = await lab.episode(policy, SIMULATED)
    assert sum("call submit_job" in message["content"] for message in policy.messages[2:]) == 2
    assert (episode.status, episode.stop_reason, episode.reward) == ("no_submission", "stalled", -0.1)


@pytest.mark.parametrize("text", ["<tool_call>{submit_job}</tool_call>", '<tool_call>{"name": "submit_job"'])
async def test_a_malformed_tool_call_is_explained_to_the_agent(lab, text):
    policy = Script(tw.Turn(text), SUBMIT)
    episode = await lab.episode(policy, SIMULATED)
    assert "a tool call is JSON" in policy.replies[0]
    assert (episode.status, episode.attempts) == ("completed", 1)


async def test_the_turn_limit_stops_an_agent_that_keeps_calling_tools(lab):
    nine_calls = [("list_files", {})] * 9
    episode = await lab.episode(Script(*nine_calls, SUBMIT), SIMULATED, "episode.max_turns=5")
    assert (episode.status, episode.stop_reason, episode.turns) == ("no_submission", "max_turns", 5)


async def test_calls_after_an_accepted_submission_change_nothing(lab):
    turn = tw.Turn(calls=(tw.ToolCall(*SUBMIT), tw.ToolCall(*BREAK_JOB), tw.ToolCall(*SUBMIT)))
    episode = await lab.episode(Script(turn), SIMULATED)
    assert episode.attempts == 1
    assert "group_size = 8" in Path(episode.path, "workspace/job.toml").read_text()


async def test_the_file_tools_keep_content_exactly_and_explain_mistakes(lab):
    content = "  1.10\r\n\t{\"é\": '\\n'}\n\n"
    cases = [
        (("write_file", {"path": "./data/my notes.txt", "content": content}), "ok"),
        (("read_file", {"path": "data/my notes.txt"}), content),
        (("list_files", {}), "INSTRUCTIONS.md\ndata/my notes.txt\nenvironment.py\njob.toml"),
        (("read_file", {"path": "../../trainwright.db"}), "not a path in the workspace"),
        (("write_file", {"path": str(lab.folder / "out"), "content": "x"}), "not a path in the workspace"),
        (("write_file", {"path": "job.toml/x", "content": "x"}), "clashes with job.toml"),
        (("write_file", {"path": "JOB.toml", "content": "x"}), "clashes with job.toml"),
        (("write_file", {"path": "INSTRUCTIONS.md", "content": "x"}), "read-only"),
        (("write_file", {"path": "big", "content": "x" * 300_000}), "at most 256 KiB"),
        (("write_file", {"path": "odd", "content": "\ud800"}), "Unicode text"),
        (("write_file", {"path": "a"}), "needs content"),
        (("read_file", {"path": "nothing"}), "there is no file nothing"),
        (edit("absent", "x"), "occurs 0 times"),
        (edit("= 8", "= 4"), "occurs 2 times"),
        (("invoke", {}), "no tool invoke"),
    ]
    policy = Script(*(call for call, _ in cases))
    await lab.episode(policy, SIMULATED)
    assert len(policy.replies) == len(cases)
    for (call, expected), reply in zip(cases, policy.replies, strict=True):
        assert expected in reply, call
    assert not (lab.folder / "out").exists()


async def test_the_instructions_describe_the_configured_reward(lab):
    async def reward_section(*overrides):
        policy = Script()
        await lab.episode(policy, SIMULATED, *overrides)
        return policy.messages[1]["content"].partition("## Your reward")[2]

    assert "0.35" not in await reward_section()
    assert "validation (weight 0.35): 0.9^" in await reward_section("reward.disclose=full")
    assert "train_speed" not in await reward_section("reward.weights={job_quality = 1}")


async def test_an_identical_job_is_trained_once_and_keeps_its_training_time(lab):
    first = await lab.episode(Script(SUBMIT))
    again = await lab.episode(Script(edit("steps = 8", "steps = 8  # as before"), SUBMIT))
    assert (first.cached, again.cached) == (False, True)
    assert (again.train_seconds, again.reward) == (first.train_seconds, first.reward)
    assert Path(again.path, "adapter/skill").exists()
    assert len(lab.arrivals("train")) == len(lab.arrivals("baseline")) == 1


async def test_another_seed_or_model_revision_is_trained_again_and_another_eval_seed_is_only_evaluated(lab):
    def counts():
        return {stage: len(lab.arrivals(stage)) for stage in ("train", "evaluate", "baseline")}

    await lab.episode(Script(SUBMIT))
    assert counts() == {"train": 1, "evaluate": 1, "baseline": 1}

    # The stand-in trainer gives the same weights for every seed, so their scores are reused.
    await lab.episode(Script(SUBMIT), seed=1)
    assert counts() == {"train": 2, "evaluate": 1, "baseline": 1}

    await lab.episode(Script(SUBMIT), "eval.seed=other")
    assert counts() == {"train": 2, "evaluate": 2, "baseline": 2}

    (lab.folder / "weak/config.json").write_text('{"skill": 21}')
    await lab.episode(Script(SUBMIT))
    assert counts() == {"train": 3, "evaluate": 3, "baseline": 3}


async def test_identical_jobs_share_one_training_even_if_one_of_their_episodes_is_cancelled(lab):
    lab.hold("train")
    waiting = set()

    def on_progress(episode_id, progress):
        if progress.stage == "training":
            waiting.add(episode_id)

    async with lab.engine(on_progress=on_progress) as engine:
        episodes = [asyncio.create_task(engine.run_episode(engine.task(), Script(SUBMIT), 0)) for _ in range(3)]
        while len(waiting) < 3:
            await asyncio.sleep(0.02)
        episodes[0].cancel()
        await asyncio.sleep(0.3)
        lab.release("train")
        finished = await asyncio.gather(*episodes[1:])
    assert [episode.status for episode in finished] == ["completed", "completed"]
    assert sorted(episode.cached for episode in finished) == [False, True]
    assert len(lab.arrivals("train")) == 1


async def test_simulated_results_are_marked_and_never_reused_as_real(lab):
    simulated = await lab.episode(Script(SUBMIT), SIMULATED)
    real = await lab.episode(Script(SUBMIT))
    assert (simulated.simulated, simulated.pre, simulated.post) == (True, 0.25, 0.75)
    assert (real.simulated, real.cached, real.baselines[0].simulated) == (False, False, False)


async def test_a_baseline_from_other_hardware_is_flagged(lab, monkeypatch):
    on_the_same_hardware = await lab.episode(Script(SUBMIT))
    assert not on_the_same_hardware.hardware_mismatch
    monkeypatch.setenv("STAND_IN_HARDWARE", "slide rule")
    # The weights must differ, or the evaluation from the first hardware would be reused.
    on_other_hardware = await lab.episode(Script(edit("steps = 8", "steps = 7"), SUBMIT))
    assert on_other_hardware.hardware_mismatch


async def test_training_on_hidden_items_is_recorded_as_overlap(lab):
    first = await lab.episode(Script(SUBMIT))
    leaked = [transcript["item"] for transcript in hidden_transcripts(first)[:8]]
    cheat = edit("return make_item(", f"return rng.choice({leaked}) or make_item(", "environment.py")
    episode = await lab.episode(Script(cheat, edit("steps = 8", "steps = 20"), SUBMIT))
    assert (first.result.trained.overlap, episode.result.trained.overlap) == (0, 8 / 64)


async def test_an_agent_that_uses_up_the_episodes_budget_is_scored_on_its_work_so_far(lab):
    policy = Script(BREAK_JOB, SUBMIT, FIX_JOB, SUBMIT, usd=0.4)
    episode = await lab.episode(policy, SIMULATED, "budget.episode_usd=1")
    assert (episode.status, episode.stop_reason, episode.reward, episode.cost_usd) == ("invalid", "budget", 0, 0.8)


async def test_the_token_budget_applies_when_prices_are_unknown(lab):
    episode = await lab.episode(Script(BREAK_JOB, FIX_JOB, SUBMIT, usd=None), SIMULATED, "budget.episode_tokens=20")
    assert (episode.status, episode.turns, episode.cost_usd) == ("no_submission", 2, None)


async def test_an_episode_cut_off_by_the_homes_budget_has_no_reward(lab):
    episode = await lab.episode(Script(BREAK_JOB, FIX_JOB, SUBMIT, usd=0.4), SIMULATED, "budget.total_usd=1")
    assert (episode.status, episode.reward, episode.terms) == ("over_budget", None, None)


async def test_an_exception_in_a_policy_keeps_the_episodes_workspace_and_costs(lab):
    with pytest.raises(ZeroDivisionError):
        await lab.episode(Script(BREAK_JOB, ZeroDivisionError(), usd=0.1), SIMULATED)
    async with lab.engine() as engine:
        (episode,) = engine.home.episodes.matching()
    assert (episode.status, episode.reward, episode.cost_usd) == ("unfinished", None, 0.2)
    assert "group_size = 1" in Path(episode.path, "workspace/job.toml").read_text()


async def test_a_reward_term_that_is_not_finite_raises_an_error_and_gives_no_reward(lab):
    class Broken(tw.RewardTerm):
        name = "broken"

        def score(self, record):
            return float("nan")

    class Plugin:
        @tw.hookimpl
        def register_rewards(self, register):
            register(Broken)

    async with lab.engine(SIMULATED, "reward.weights.broken=1", registry=tw.Registry([Plugin()])) as engine:
        with pytest.raises(tw.TrainwrightError, match="broken gave nan"):
            await engine.run_episode(engine.task(), Script(SUBMIT), 0)
        assert [(episode.post, episode.reward) for episode in engine.home.episodes.matching()] == [(0.75, None)]
