"""Validates a whole workspace, and freezes it as a job if it has no problems."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from trainwright.errors import InfrastructureFault
from trainwright.inputs.tables import suggestion
from trainwright.inputs.text import normalize_line_ends
from trainwright.jobs.environments import EnvironmentType, environment_type_of
from trainwright.jobs.job import JOB_FILE, Job
from trainwright.jobs.problem import Problem, Verdict
from trainwright.jobs.settings import GrpoStage, JobSettings
from trainwright.jobs.trainer import InnerTrainer
from trainwright.jobs.validation.environment_checks import EnvironmentChecks
from trainwright.jobs.validation.family_samples import sample_family
from trainwright.jobs.validation.job_file import JobFile
from trainwright.registry import Registry
from trainwright.rollout.digest import digest
from trainwright.rollout.environment import Environment, EnvironmentFault
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.host import Sandbox
from trainwright.tasks.family import Family
from trainwright.tasks.loading import family_of
from trainwright.tasks.task import Task

MAX_PROBLEMS = 40
_CACHED_CHARACTERS = 100_000_000
_CACHED_VERDICTS = 4096
"""An outer loop submits the same few jobs of each task again and again."""


@dataclass
class Validator:
    """Validates workspaces for one trainer, and remembers the latest workspaces that passed."""

    registry: Registry
    trainer: InnerTrainer
    unsafe_no_sandbox: bool = False
    _passed: dict[str, Verdict] = field(default_factory=dict)
    _running: dict[str, asyncio.Event] = field(default_factory=dict)

    async def validate(self, task: Task, files: Mapping[str, str]) -> Verdict:
        """Return the job, or every problem. Raises InfrastructureFault if this machine has no sandbox."""
        key = digest(task.model_dump(), dict(files))
        if key in self._running:  # The episodes of a group often submit the same job at the same moment.
            await self._running[key].wait()
        if key in self._passed:
            return self._passed[key]
        finished = self._running[key] = asyncio.Event()
        try:
            return await self._validate(task, files, key)
        finally:
            self._running.pop(key, None)
            finished.set()

    async def _validate(self, task: Task, files: Mapping[str, str], key: str) -> Verdict:
        family = family_of(task, self.registry)
        environment_type = environment_type_of(task, self.registry)
        with _requiring_sandbox():
            verdict = await validate_files(files, family, task, self.trainer, environment_type, self.unsafe_no_sandbox)
        if verdict.ok:  # A refusal is not remembered, because its cause may be a timeout on a busy machine.
            self._remember(key, verdict)
        return verdict

    def _remember(self, key: str, verdict: Verdict) -> None:
        self._passed[key] = verdict
        characters = sum(map(_characters_in, self._passed.values()))
        while len(self._passed) > _CACHED_VERDICTS or (characters > _CACHED_CHARACTERS and len(self._passed) > 1):
            characters -= _characters_in(self._passed.pop(next(iter(self._passed))))


def _characters_in(verdict: Verdict) -> int:
    return sum(map(len, verdict.job.files.values())) if verdict.job else 0


def check_sandbox(*, unsafe_no_sandbox: bool = False) -> tuple[str, ...]:
    """Start an empty sandbox and return its layers. Raises InfrastructureFault if this machine cannot confine code."""
    with _requiring_sandbox(), contextlib.closing(Sandbox({}, unsafe=unsafe_no_sandbox)) as sandbox:
        return sandbox.layers


async def validate_files(
    files: Mapping[str, str],
    family: Family,
    task: Task,
    trainer: InnerTrainer,
    environment_type: EnvironmentType,
    unsafe_no_sandbox: bool = False,
) -> Verdict:
    """Check a workspace's files, and report all of their problems at once."""
    files = {name: normalize_line_ends(text.lstrip("\ufeff")) for name, text in files.items()} | dict(family.data())
    problems = [
        Problem(code="missing_file", message="the workspace needs this file", file=name)
        for name in (environment_type.code_file, JOB_FILE)
        if name not in files
    ]
    problems += environment_type.check_files(files)
    job_file = JobFile(files.get(JOB_FILE, ""), task, trainer)
    if JOB_FILE in files:
        problems += job_file.problems
    job = Job.freeze(files, job_file.settings)
    if environment_type.code_file in files:
        await asyncio.to_thread(environment_type.prepare)
        samples = await sample_family(family, task, task.model(job.settings.base_model))

        def run_checks(tries: int = 2) -> list[Problem]:
            checks = EnvironmentChecks(environment_type.code_file, samples, job.settings, task.limits)
            with checks.clock.ticking():
                found = asyncio.run(_run_environment(job, job_file, environment_type, checks, unsafe_no_sandbox))
            # As in training, a kill counts against the code only if it happens again.
            return run_checks(tries - 1) if checks.was_killed and tries > 1 else found

        # The agent's code may hang for seconds, during which other episodes must go on.
        problems += await asyncio.to_thread(run_checks)
    return Verdict(problems=tuple(problems[:MAX_PROBLEMS])) if problems else Verdict(job=job)


async def _run_environment(
    job: Job, job_file: JobFile, environment_type: EnvironmentType, checks: EnvironmentChecks, unsafe_no_sandbox: bool
) -> list[Problem]:
    # If job.toml is unreadable, the environment is checked under the default settings.
    stages = job_file.stages or {"": GrpoStage(**job.settings.stages[0].model_dump())}
    environments: list[Environment] = []
    with contextlib.suppress(EnvironmentFault), contextlib.ExitStack() as stack:
        with checks.reporting_faults("import", "importing it failed"):
            for _ in range(2):
                environment = environment_type.open(job.files, unsafe_no_sandbox=unsafe_no_sandbox)
                environments.append(stack.enter_context(contextlib.closing(environment)))
        if len(environments) == 2:
            await checks.run(environments[0], environments[1], list(stages.values()))
    problems = checks.problems
    rubric = environments[0].rubric if environments else None
    for prefix, stage in stages.items():
        if stage.uses_rubric:
            problems += _mismatches(job_file, prefix, job.settings.for_stage(stage), rubric, checks.turns_needed)
    return problems


def _mismatches(
    job_file: JobFile, prefix: str, settings: JobSettings, rubric: Sequence[str] | None, turns_needed: int
) -> Iterator[Problem]:
    """Yield the settings of one stage that do not fit the environment."""
    for name in settings.rubric:
        if rubric and name not in rubric:
            message = f"is not in RUBRIC; {suggestion(name, rubric)}"
            yield job_file.problem("unknown_key", f"{prefix}rubric.{name}", message)
    if turns_needed > settings.max_turns:
        message = f"{settings.max_turns} is too few: the rollouts of solve take {turns_needed} turns or more"
        yield job_file.problem("cannot_learn", f"{prefix}max_turns", message)


@contextlib.contextmanager
def _requiring_sandbox() -> Iterator[None]:
    try:
        yield
    except SandboxUnavailable as error:
        raise InfrastructureFault(str(error)) from error
