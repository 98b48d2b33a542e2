"""Writes the files of the starter and of the reference job."""

import inspect
import math
import textwrap
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from trainwright import Task
from trainwright_dataset.config import BUILT_IN_GRADERS, DatasetConfig, DatasetInfo

TRAIN_FILE = "data/train.jsonl"
CHOICES_FILE = "data/choices.json"

_SFT_BATCH_SIZE = 16
_LORA_RANK = 32
_MIN_SFT_STEPS = 20
_CHAT_TEMPLATE_TOKENS = 15
_BYTES_PER_TOKEN = 3.5
# These speeds are low on purpose, so that the reference job finishes in time on an ordinary laptop or a small GPU.
_CPU_TOKENS_PER_SECOND = 250
_GPU_TOKENS_PER_SECOND = 2000

_SOLVE = '''

def solve(task):
    """Return no tool calls, and the text to train on. An item has a "reply" if that text is not just its answer."""
    return [], task.get("reply", task["answer"])
'''
_DEMONSTRATIONS = '''

def demonstrations(rng):
    """Yield every train row once, in random order. Shuffling as it goes keeps each call short on a large file."""
    rows = TRAIN.copy()
    while rows:
        index = rng.randrange(len(rows))
        rows[index], rows[-1] = rows[-1], rows[index]
        yield json.loads(rows.pop())
'''


def build_environment(config: DatasetConfig, info: DatasetInfo, user_definitions: Mapping[str, Any]) -> str:
    """Return environment.py, which consists of the user's code, the graders and the template."""
    files = resources.files(__package__)
    graders = (files / "graders.py").read_text("utf-8")
    grader_class = "Grader"
    if info.source:
        # Inside a function, the graders' names cannot clash with those of the user's code.
        body = textwrap.indent(f"{graders}\nreturn Grader\n", "    ")
        graders = f"{info.source}\n\n\ndef _built_in_grader_class():\n{body}\n\nimport json\n"
        grader_class = "_built_in_grader_class()"
    if info.choices and info.version > 1:
        choices = f'json.loads(open("{CHOICES_FILE}", "rb").read())'
    else:
        choices = repr({choice: choice for choice in info.choices})
    is_built_in = config.grader in BUILT_IN_GRADERS
    arguments = f"{config.grader!r}, tolerance={config.tolerance!r}, worked={info.worked}, choices={choices}"
    template = (files / "environment.py.txt").read_text("utf-8")
    if not is_built_in and inspect.iscoroutinefunction(user_definitions[config.grader]):
        template = template.replace("def graded", "async def graded").replace("{grading}", "await {grading}")
    return graders + template.format(
        grader=f"{grader_class}({arguments})",
        solve="" if "solve" in user_definitions else _SOLVE,
        demonstrations="" if "demonstrations" in user_definitions else _DEMONSTRATIONS,
        grading="GRADER.score(task, rollout.answer)" if is_built_in else f"{config.grader}(task, rollout)",
        tools=", ".join(config.tools),
    )


def starter_settings(task: Task) -> str:
    """Return a job.toml with mediocre settings."""
    if "grpo" not in task.methods:
        return _sft_settings(task, steps=8, learning_rate=0.00001)
    return _grpo_settings(task, steps=8, learning_rate=0.00001, well_formed_weight=0.0)


def reference_settings(task: Task, train_lines: Sequence[str], system_prompt: str) -> str:
    """Return a job.toml that is known to be good: about one epoch of sft if the task allows it, and otherwise GRPO."""
    is_small = task.models[0].dialect == "compact"
    if "sft" not in task.methods:
        if is_small:
            return _grpo_settings(task, steps=24, learning_rate=0.0003, well_formed_weight=0.1)
        return _grpo_settings(task, steps=40, learning_rate=0.0001, well_formed_weight=0.1)

    batch_size = min(_SFT_BATCH_SIZE, task.limits.max_batch_size)
    mean_bytes = sum(map(len, train_lines)) / len(train_lines) + len(system_prompt)
    tokens_per_step = batch_size * (mean_bytes / _BYTES_PER_TOKEN + _CHAT_TEMPLATE_TOKENS)
    speed = _GPU_TOKENS_PER_SECOND if task.limits.gpu_memory_gb else _CPU_TOKENS_PER_SECOND
    steps_in_time = max(1, int(task.limits.train_seconds * speed / tokens_per_step))
    epoch = max(_MIN_SFT_STEPS, math.ceil(len(train_lines) / batch_size))
    return _sft_settings(task, steps=min(epoch, steps_in_time), learning_rate=0.001 if is_small else 0.0003)


def _grpo_settings(task: Task, steps: int, learning_rate: float, well_formed_weight: float) -> str:
    rubric = {"graded": 1.0, "well_formed": well_formed_weight}
    return task.job_toml(
        steps=steps, batch_size=64, group_size=8, learning_rate=learning_rate, temperature=1.0, rubric=rubric
    )


def _sft_settings(task: Task, steps: int, learning_rate: float) -> str:
    # `job_toml` lowers only top-level keys to the limits, so the stage's keys are written there and then moved.
    within_limits = task.job_toml(steps=steps, batch_size=_SFT_BATCH_SIZE, learning_rate=learning_rate)
    base_model, _, stage = within_limits.partition("\n")
    rank = min(_LORA_RANK, task.limits.max_lora_rank)
    return (
        f"{base_model}\n\n[rubric]\ngraded = 1.0\nwell_formed = 0.1\n\n"
        f"[prime_rl.trainer.model.lora]\nrank = {rank}\nalpha = {rank}\n\n"
        f'[[stage]]\nmethod = "sft"\n{stage}'
    )
