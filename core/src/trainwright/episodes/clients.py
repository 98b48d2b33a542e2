"""The ways of playing an episode: with a policy, from a folder, with a ready-made job, or after an interruption."""

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime

from trainwright.config.selection import build_selected
from trainwright.episodes.agent import profile_of
from trainwright.episodes.agent_tools import tools_for
from trainwright.episodes.chat import chat, play_session
from trainwright.episodes.experiments import pretend_experiment
from trainwright.episodes.external import play_external
from trainwright.episodes.services import Services
from trainwright.episodes.session import EpisodeSession
from trainwright.episodes.workspace import Workspace
from trainwright.errors import InfrastructureFault, OverBudget, TrainwrightError
from trainwright.jobs.job import Job
from trainwright.jobs.problem import Verdict
from trainwright.records.episode import Episode, Profile
from trainwright.rollout.messages import Policy
from trainwright.store.detached import Handover
from trainwright.store.episodes import new_id
from trainwright.tasks.loading import family_of
from trainwright.tasks.task import Task


def new_session(services: Services, task: Task, agent: Profile, seed: int, run: str | None = None) -> EpisodeSession:
    """Return the session of a new episode. Nothing is stored until the session is entered."""
    id = new_id("ep")
    record = Episode(
        id=id,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        task=task,
        agent=agent,
        seed=seed,
        split=services.settings.eval.split,
        run=run,
        step=services.home.runs.count_steps(run) + 1 if run else None,
        simulated=services.jobs.provider.simulated,
        reward_settings=services.reward.settings,
        widened_interval=True,
        path=str(services.home.episodes.folder / id),
    )
    return _session_of(services, record)


@contextlib.asynccontextmanager
async def open_episode(
    services: Services, task: Task, agent: Profile, seed: int, run: str | None
) -> AsyncIterator[EpisodeSession]:
    services.require_sandbox()
    async with new_session(services, task, agent, seed, run) as session:
        await session.start()
        yield session


async def run_episode(
    services: Services, task: Task, policy: Policy, seed: int, run: str | None, key: str | None
) -> Episode:
    services.require_sandbox()
    earlier = services.home.episodes.named(key) if key else None
    if earlier and earlier.reward is not None:
        return earlier
    if earlier and earlier.passed:
        return await finish_submitted(services, earlier)
    # A run needs the log-probabilities of its agent's turns, which a replay of the stored turns would not give.
    if earlier and not run and _can_continue(services, earlier, task, profile_of(policy), seed):
        return await _play(services, _session_of(services, earlier), policy)
    session = new_session(services, task, profile_of(policy), seed, run)
    if key:
        services.home.episodes.name(session.record, key)
    return await _play(services, session, policy)


async def resume_episode(services: Services, record: Episode, policy: Policy | None) -> Episode:
    services.require_sandbox()
    if record.reward is not None:
        return record
    if record.run:
        raise TrainwrightError(f"{record.id} belongs to a run: train --resume {record.run}")
    if (record.split, record.simulated) != (services.settings.eval.split, services.jobs.provider.simulated):
        raise TrainwrightError(f"{record.id} began with another provider or eval.split: give it those settings")
    if record.passed:
        return await finish_submitted(services, record)
    if record.agent.external:
        raise TrainwrightError(f"{record.id} has no job, and its agent's program cannot continue: start a new episode")
    policy = policy or create_policy(services, record.task, record.seed)
    if profile_of(policy) != record.agent:
        agent = " ".join(filter(None, (record.agent.name, record.agent.model)))
        raise TrainwrightError(f"{record.id} was played by {agent}: give it the same agent and settings")
    return await _play(services, _session_of(services, record), policy)


async def submit_files(
    services: Services, task: Task, author: Profile, seed: int, files: Mapping[str, str], verdict: Verdict
) -> Episode:
    """Play an episode whose only attempt is these files, which have been validated already."""
    session = new_session(services, task, author, seed)
    with contextlib.suppress(InfrastructureFault, OverBudget):  # The session records both.
        async with session:
            await session.start_with_verdict(files, verdict)
    return session.record


async def run_job(services: Services, task: Task, job: Job, seed: int, author: str) -> Episode:
    data = family_of(task, services.registry).data()
    files = {name: text for name, text in job.files.items() if name not in data}
    return await submit_files(services, task, Profile(name=author, scripted=True), seed, files, Verdict(job=job))


async def retry(services: Services, record: Episode) -> Episode:
    """Forget the stored failures and lost weights of an episode's jobs, and run its submitted job as a new episode."""
    jobs = services.jobs
    if record.simulated != jobs.provider.simulated:
        raise TrainwrightError(f"{record.id} began with another provider: name it with --provider")
    for experiment in record.experiments:
        if experiment.key and experiment.result and experiment.result.fault:
            services.home.queue.forget_result(experiment.key, experiment.result)
    recipe = services.home.episodes.recipe(record)
    await jobs.forget_unusable_result(
        jobs.train_request(recipe), await jobs.eval_request(record.task, recipe.model, record.split)
    )
    return await run_job(services, record.task, recipe.job, record.seed, "retry")


async def rehearse(services: Services, task: Task, policy: Policy) -> bool:
    agent, limits = profile_of(policy), services.settings.episode
    files = services.first_files(task, starter=services.starts_from_starter(agent))
    family = family_of(task, services.registry)
    workspace = Workspace(files, data=family.data())
    validate = functools.partial(services.validator.validate, task)
    tools = tools_for(family, task, agent, workspace, validate, limits.max_attempts, pretend_experiment)
    prompt = await services.first_prompt(task, agent, files, functools.partial(services.on_progress, ""))
    await chat(policy, tools, prompt, task, services)
    await tools.finish()
    return tools.job is not None


def create_policy(services: Services, task: Task, seed: int, agent: str | None = None) -> Policy:
    settings, registry = services.settings, services.registry
    if agent is None or agent == settings.agent.type:
        plugin = build_selected("agent", settings, registry)
    else:
        plugin = registry.get("agent", agent)()
    policy: Policy = plugin.policy(family_of(task, registry), task, seed)
    return policy


def _can_continue(services: Services, record: Episode, task: Task, agent: Profile, seed: int) -> bool:
    if agent.external:  # A program's own memory of its turns is gone.
        return False
    wanted = (task, agent, seed, None, services.settings.eval.split, services.jobs.provider.simulated)
    return (record.task, record.agent, record.seed, record.run, record.split, record.simulated) == wanted


def _session_of(services: Services, record: Episode) -> EpisodeSession:
    # A reward or a provider that cannot work must say so before the agent is paid.
    _ = services.reward
    services.jobs.provider.capacity()
    return EpisodeSession(record, services)


async def _play(services: Services, session: EpisodeSession, policy: Policy) -> Episode:
    agent = session.record.agent
    play = play_external if agent.external else play_session
    with contextlib.ExitStack() as stack:
        if agent.detached:
            handover = Handover.of(services.settings, unsafe_no_sandbox=services.unsafe_no_sandbox)
            stack.enter_context(services.home.detached.add(session.record.id, handover))
        with contextlib.suppress(InfrastructureFault, OverBudget):  # The session records both.
            async with session:
                await session.start()
                await play(session, policy, services)
    return session.record


async def finish_submitted(services: Services, record: Episode) -> Episode:
    async with _session_of(services, record) as session:
        return await session.finish()
