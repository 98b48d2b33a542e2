"""Probes a whole workspace, and freezes it if nothing is wrong."""

import asyncio
import contextlib
from collections.abc import Mapping

import tomlkit

from trainwright.inputs.tables import nearest
from trainwright.inputs.text import decode
from trainwright.jobs.job import Job, JobSettings
from trainwright.jobs.training import InnerTrainer
from trainwright.portable.environment import Environment
from trainwright.portable.sandbox import EnvironmentFault, Sandbox
from trainwright.probe import job_file, trials
from trainwright.probe.problem import Problem, Verdict
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task

MAX_PROBLEMS = 40


def probe(files: Mapping[str, str], family: Family, task: Task, trainer: InnerTrainer, *, unsafe: bool) -> Verdict:
    """Report every problem at once. This blocks, so async callers give it a thread."""
    files = {name: decode(text.encode()) for name, text in files.items()} | dict(family.data())
    problems = [
        Problem(code="missing_file", message="the workspace needs this file", file=name)
        for name in (trials.FILE, job_file.FILE)
        if name not in files
    ]
    problems += [
        Problem(
            code="extra_code", message=f"{trials.FILE} is the only code file: move this there, and empty it", file=name
        )
        for name, text in files.items()
        if name.lower().endswith(".py") and name != trials.FILE and text.strip()
    ]
    written = job_file.JobFile(files.get(job_file.FILE, ""), task, trainer)
    if job_file.FILE in files:
        problems += written.problems
    job = frozen(files, written.settings)
    if trials.FILE in files:
        problems += asyncio.run(_try(job, written, family, task, unsafe=unsafe))
    return Verdict(problems=tuple(problems[:MAX_PROBLEMS])) if problems else Verdict(job=job)


async def _try(job: Job, written: job_file.JobFile, family: Family, task: Task, *, unsafe: bool) -> list[Problem]:
    checks = trials.Trials(family, task, job.settings)
    environments: list[Environment] = []
    with contextlib.suppress(EnvironmentFault), contextlib.ExitStack() as stack:
        # A second process shows tasks that depend on anything but their seed.
        with checks.attempt("import", "importing it failed"):
            for _ in range(2):
                sandbox = stack.enter_context(contextlib.closing(Sandbox(job.files, unsafe=unsafe)))
                environments.append(Environment(sandbox))
        if len(environments) == 2:
            await checks.run(*environments)
    problems = checks.problems
    if environments and (rubric := environments[0].rubric):
        problems += [
            written.problem("unknown_key", f"rubric.{name}", f"is not in RUBRIC; {nearest(name, rubric)}")
            for name in job.settings.rubric
            if name not in rubric
        ]
    if checks.unreachable:
        message = f"{job.settings.max_turns} is too few: the rollouts of solve take {checks.unreachable} turns or more"
        problems.append(written.problem("cannot_learn", "max_turns", message))
    return problems


def frozen(files: Mapping[str, str], settings: JobSettings) -> Job:
    return Job(files={**files, job_file.FILE: _canonical(settings)}, settings=settings)


def _canonical(settings: JobSettings) -> str:
    document = tomlkit.document()
    document.update(settings.model_dump(exclude_none=True, exclude={"rubric", "prime_rl"}))
    document["rubric"] = dict(sorted(settings.rubric.items()))
    options = "".join(
        f"{key} = {tomlkit.item(value).as_string()}\n" for key, value in sorted(settings.prime_rl.items())
    )
    return f"{document.as_string()}\n[prime_rl]\n{options}"
