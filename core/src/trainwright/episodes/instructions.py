"""What the agent is told, generated from the task and the reward in force."""

from collections.abc import Iterator, Sequence
from importlib import resources

import tomlkit

from trainwright.jobs.prime_rl import Option, allow_list, spelled
from trainwright.jobs.training import InnerTrainer, limits_under
from trainwright.portable.dialects import DIALECTS
from trainwright.portable.rollout import Example
from trainwright.portable.sandbox import MIB, SandboxLimits
from trainwright.portable.tools import Tool
from trainwright.portable.turns import ToolCall
from trainwright.probe.job_file import defaults
from trainwright.tasks.family import Family, Item, interface, solved
from trainwright.tasks.task import Task

SYSTEM = "You train small language models by writing reinforcement-learning jobs. Work through your tools."
BRIEF_SYSTEM = "You tune a training job."
NUDGE = "Go on with a tool call. When the workspace is ready, call submit_job."
_DIALECTS = {
    "native": "calls tools through its chat template; its first reply without a call is its answer",
    "compact": "writes one call a turn, as `tool(a, b)`, and ends with `answer(x)`; it is shown one worked example",
}
_EXPERIMENTS = """## Experiments

You may train up to {task.max_jobs} jobs. `run_experiment` checks the workspace, freezes it and queues it, and
several can run at once. A refusal there costs no attempt. `get_results` waits, then gives the training curve, the
score on {task.eval_items} dev items and a few of those that failed. `submit_job(experiment)` makes an experiment your
answer: its model is scored on the hidden items as it is. Without one, it trains the workspace as one more job."""
_COMPUTE = """## Compute

Your jobs together may train on {task.token_budget} tokens, prompts included. A job starts only if
steps x batch_size x {task.limits.context_tokens} fits in what is left. If it finishes, it is charged what it used."""


def brief(task: Task) -> str:
    trying = f" Run up to {task.max_jobs} experiments, on {task.token_budget} tokens." * (task.max_jobs > 1)
    return f"Task {task.name}. {task.description} Improve job.toml, then submit.{trying}"


def instructions(
    family: Family, task: Task, dev: Sequence[Item], trainer: InnerTrainer, attempts: int, reward: str
) -> str:
    task = task.model_copy(update={"limits": limits_under(trainer, task.limits)})
    tools, sandbox, ceilings = interface(family), SandboxLimits(), task.limits.ceilings()
    settings = [
        f"{key} = {tomlkit.item(value).as_string()}" + (f"  # at most {ceilings[key]:g}" if key in ceilings else "")
        for key, value in defaults(task).items()
    ]
    options = [
        f"- `{key}`: {_described(option, trainer.honours[key])}"
        for key, option in allow_list(task.limits).items()
        if key in trainer.honours and not option.same_as
    ]
    template = (resources.files(__package__) / "instructions.md").read_text("utf-8")
    return template.format(
        name=task.name,
        description=task.description,
        eval_items=task.eval_items,
        limits=task.limits,
        system_prompt=family.system_prompt,
        grading=family.grading,
        tools="\n".join(f"- `{tool.signature}`: {tool.description}" for tool in tools) or "(none)",
        models="\n".join(f"- `{model.name}` {_DIALECTS[model.dialect]}" for model in task.models),
        examples="\n\n".join(_transcript(solved(family, item), tools) for item in dev) or "(none)",
        sandbox=sandbox,
        memory_mib=sandbox.memory // MIB,
        stubs="\n\n".join(f"def {tool.signature} -> str: ..." for tool in tools),
        tool_names=", ".join(tool.name for tool in tools),
        settings="\n".join(settings),
        gpu=f" (a GPU has {task.limits.gpu_memory_gb:g} GB or more)" if task.limits.gpu_memory_gb else "",
        prime_rl="\n".join(options) or "(none)",
        attempts=attempts,
        reward=reward,
        more="".join(f"\n{section}\n" for section in _further_sections(family, task)),
    )


def _further_sections(family: Family, task: Task) -> Iterator[str]:
    if data := family.data():
        files = "\n".join(f"- `{name}`, of {text.count(chr(10))} lines" for name, text in data.items())
        yield f"## Data\n\nenvironment.py can open these read-only files, which hold no evaluation item.\n{files}"
    if task.max_jobs > 1:
        yield _EXPERIMENTS.format(task=task)
    if task.max_jobs > 1 or task.compute_tokens:
        yield _COMPUTE.format(task=task)


def _described(option: Option, known: Sequence[str] | None) -> str:
    parts = [
        " or ".join(known or [str(option)]),
        "" if option.default is None else f"default {spelled(option.default)}",
        f"only with type {' or '.join(option.only_with)}" if option.only_with else "",
        "" if known else option.hint,
    ]
    return "; ".join(filter(None, parts))


def _transcript(example: Example, tools: Sequence[Tool]) -> str:
    calls = [f"{DIALECTS['compact'].write(ToolCall(c.name, c.arguments), tools)} -> {c.result}" for c in example.calls]
    return "\n".join(["```", example.prompt, *calls, f"Answer: {example.answer}", "```"])
