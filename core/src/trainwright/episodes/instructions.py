"""Writes what the agent is told, from the task, the trainer and the reward."""

from collections.abc import Iterator, Sequence
from importlib import resources

import tomlkit

from trainwright.episodes.model_view import describe_model_view, fenced
from trainwright.jobs.environments import EnvironmentType
from trainwright.jobs.options import Option, toml_spelling
from trainwright.jobs.settings import Stage
from trainwright.jobs.trainer import InnerTrainer, limits_under
from trainwright.jobs.validation.job_file import default_settings
from trainwright.rollout.dialects import DIALECTS
from trainwright.rollout.loop import Example
from trainwright.rollout.messages import ToolCall
from trainwright.rollout.tools import Tool
from trainwright.tasks.family import Family, Item, describe_tools, worked_example
from trainwright.tasks.task import GRPO, SFT, Task

SYSTEM = "You train small language models by writing reinforcement-learning jobs. Work through your tools."
BRIEF_SYSTEM = "You tune a training job."
NUDGE = "Go on with a tool call. When the workspace is ready, call submit_job."
_DIALECTS = {
    "native": "calls tools through its chat template; its first reply without a call is its answer",
    "compact": "writes one call a turn, as `tool(a, b)`, and ends with `answer(x)`; it is shown one worked example",
}
_STAGES = """## Stages

A job may consist of stages, each of which continues from the weights of the one before. It may have at most {most}.
Write each as a `[[stage]]` table with a `method`. A key that a stage leaves out is taken from the top of job.toml, and
the limit on `steps` applies to their total. These are the methods and their keys:
{methods}"""
_SFT = """An `sft` stage is supervised fine-tuning on `batch_size` demonstrations a step. If environment.py defines the
generator `demonstrations(rng)`, they come from there, and it is started again when it runs out. It yields tasks, or
dicts whose "messages" are a conversation in OpenAI's chat format. Otherwise they come from `make_task`. A task is
demonstrated by running the calls of `solve` through your tools, or by its "answer" if there are no tools. Only the
model's own tokens carry loss. Unless you choose a scheduler, the learning rate warms up and then decays linearly. A job
without a `grpo` stage needs no RUBRIC."""
_PLAIN = "replies with its answer in plain text"
_SUBMITTING = """\
`submit_job` checks the workspace and reports every problem that it finds. You have {attempts} attempts. The
first that passes ends your work: you do not see its result."""
_COMMANDS = """\
Edit the files in this folder, and run these commands where `trainwright init` was run. DIR is this folder.

- `trainwright validate DIR` checks the workspace and reports every problem that it finds.
- `trainwright experiment DIR` trains the job. It gives the training curve, the score on {task.eval_items} dev items and
  a few of those that failed. Run it as often as you like.
- `trainwright submit DIR` is your answer: it scores the job on the hidden items. A job that an experiment has trained
  with the same `--seed` is not trained again.

Each command takes `--json`. Do not read the home, which is `runs/` by default, because it holds the hidden items."""
_COMPUTE_OF_ONE_JOB = """## Compute

A job is valid only if steps x batch_size x {task.limits.context_tokens} is at most {task.token_budget} tokens."""
_EXPERIMENTS = """## Experiments

You may train up to {task.max_jobs} jobs. `run_experiment` checks the workspace, freezes it and queues it, and
several can run at once. A refusal there costs no attempt. `get_results` waits, then gives the training curve, the
score on {task.eval_items} dev items and a few of those that failed. `submit_job(experiment)` makes an experiment your
answer: its model is scored on the hidden items as it is. Without one, it trains the workspace as one more job."""
_COMPUTE = """## Compute

Your jobs together may train on {task.token_budget} tokens, prompts included. A job starts only if
steps x batch_size x {task.limits.context_tokens} fits in what is left. If it finishes, it is charged what it used."""


def brief_instructions(task: Task) -> str:
    """Return the short prompt for an agent that is too small for the whole instructions."""
    text = f"Task {task.name}. {task.description} Improve job.toml, then submit."
    if task.max_jobs > 1:
        text += f" Run up to {task.max_jobs} experiments, on {task.token_budget} tokens."
    return text


async def write_instructions(
    family: Family,
    task: Task,
    dev_items: Sequence[Item],
    environment_type: EnvironmentType,
    trainer: InnerTrainer,
    attempts: int,
    reward: str,
    *,
    by_hand: bool,
) -> str:
    """Return the text of INSTRUCTIONS.md. `dev_items` are shown solved, and `reward` describes the reward.

    With `by_hand`, the reader has the command line in place of the agent's tools.
    """
    examples = [await worked_example(family, item) for item in dev_items]
    task = task.model_copy(update={"limits": limits_under(trainer, task.limits)})
    tools = describe_tools(family)
    plain = family.plain_replies and not tools
    options = [
        f"- `{key}`: {_describe_option(option)}"
        for key, option in trainer.job_options(task.limits).items()
        if not option.same_as
    ]
    sections = [*_optional_sections(family, task, environment_type, trainer), *_budget_sections(task, by_hand=by_hand)]
    template = (resources.files(__package__) / "instructions.md").read_text("utf-8")
    return template.format(
        name=task.name,
        description=task.description,
        eval_items=task.eval_items,
        limits=task.limits,
        system_prompt=family.system_prompt,
        grading=family.grading,
        tools="\n".join(f"- `{tool.signature}`: {tool.description}" for tool in tools) or "(none)",
        models="\n".join(f"- `{model.name}` {_PLAIN if plain else _DIALECTS[model.dialect]}" for model in task.models),
        model_view=await describe_model_view(family, task),
        examples="\n\n".join(_format_example(example, tools) for example in examples) or "(none)",
        environment=environment_type.instructions(tools),
        settings="\n".join(_default_lines(task)),
        gpu=f" (a GPU has {task.limits.gpu_memory_gb:g} GB or more)" if task.limits.gpu_memory_gb else "",
        prime_rl="\n".join(options) or "(none)",
        submitting=_COMMANDS.format(task=task) if by_hand else _SUBMITTING.format(attempts=attempts),
        reward=reward,
        more="".join(f"\n{section}\n" for section in sections),
    )


def _default_lines(task: Task) -> Iterator[str]:
    ceilings = task.limits.ceilings()
    for key, value in default_settings(task).items():
        line = f"{key} = {tomlkit.item(value).as_string()}"
        yield f"{line}  # at most {ceilings[key]:g}" if key in ceilings else line


def _optional_sections(
    family: Family, task: Task, environment_type: EnvironmentType, trainer: InnerTrainer
) -> Iterator[str]:
    methods = {name: trainer.methods[name] for name in task.methods if name in trainer.methods}
    if methods.keys() - {GRPO}:
        lines = [line for name, stage in methods.items() for line in _describe_method(name, stage)]
        yield _STAGES.format(most=trainer.max_stages, methods="\n".join(lines))
    if SFT in methods:
        yield _SFT
    if data := family.data():
        newline = "\n"
        files = "\n".join(f"- `{name}`, of {text.count(newline)} lines" for name, text in data.items())
        opening = f"{environment_type.code_file} can open these read-only files, which hold no evaluation item."
        yield f"## Data\n\n{opening}\n{files}"


def _budget_sections(task: Task, *, by_hand: bool) -> Iterator[str]:
    if by_hand:
        if task.compute_tokens:
            yield _COMPUTE_OF_ONE_JOB.format(task=task)
        return
    if task.max_jobs > 1:
        yield _EXPERIMENTS.format(task=task)
    if task.max_jobs > 1 or task.compute_tokens:
        yield _COMPUTE.format(task=task)


def _describe_method(name: str, stage: type[Stage]) -> Iterator[str]:
    yield f"- `{name}`: {', '.join(stage.model_fields)}"
    for key, field in stage.model_fields.items():
        if field.description:
            yield f"  - `{key}`: {field.description}"


def _describe_option(option: Option) -> str:
    parts = [str(option)]
    if option.default is not None:
        parts.append(f"default {toml_spelling(option.default)}")
    if option.only_with:
        parts.append(f"only with type {' or '.join(option.only_with)}")
    if option.hint:
        parts.append(option.hint)
    return "; ".join(parts)


def _format_example(example: Example, tools: Sequence[Tool]) -> str:
    compact = DIALECTS["compact"]
    calls = [f"{compact.write(ToolCall(call.name, call.arguments), tools)} -> {call.result}" for call in example.calls]
    return fenced("\n".join([example.prompt, *calls, f"Answer: {example.answer}"]))
