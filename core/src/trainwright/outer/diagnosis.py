"""The slow checks of `doctor --config`, which reach every service and machine that the settings name."""

import shutil

from trainwright.check import Check
from trainwright.config.selection import build_selected, is_missing_default
from trainwright.episodes.services import Services
from trainwright.errors import TrainwrightError
from trainwright.outer.readiness import check_jobs, checks_or_error
from trainwright.tasks.loading import load_outer_tasks, load_task


async def diagnose_run(services: Services) -> list[Check]:
    """Run every check, whichever of them fail."""
    settings, registry = services.settings, services.registry
    checks = list(await checks_or_error("agent's endpoint", build_selected("agent", settings, registry).diagnose()))
    episodes = 1
    if not is_missing_default("outer", settings, registry):
        trainer = build_selected("outer", settings, registry)
        checks += await checks_or_error("outer model", trainer.diagnose(quick=False))
        episodes = settings.outer.steps * (trainer.episodes_per_step() or 1)
    try:
        if settings.outer.tasks or settings.outer.held_out:
            tasks = [task for group in load_outer_tasks(settings, registry) for task in group]
        else:
            tasks = [load_task(settings.task, registry, settings)]
        readiness = await check_jobs(services, tasks, quick=False)
    except TrainwrightError as error:
        return [*checks, Check("tasks", False, str(error))]
    checks += readiness.checks
    if needed_gb := episodes * max(task.max_jobs for task in tasks) * readiness.weights_gb:
        free_gb = shutil.disk_usage(services.home.path).free / 1e9
        detail = f"the weights of {episodes} episodes take about {needed_gb:.1f} GB, and {free_gb:.0f} GB are free"
        advice = ". Choose a larger disk with --home, or run `trainwright prune` during the run"
        checks.append(Check("disk", needed_gb < free_gb, detail if needed_gb < free_gb else detail + advice))
    return checks
