"""Trainwright trains an AI to train AIs. These names are the public API; the modules behind them are not."""

from trainwright.archive import Archive
from trainwright.cli.invocation import with_settings
from trainwright.concurrency import together
from trainwright.engine import Engine
from trainwright.episodes.agent import Agent, Profile
from trainwright.episodes.record import Baseline, Episode
from trainwright.episodes.reward import RewardTerm
from trainwright.errors import ConfigError, InfrastructureFault, JobFault, OverBudget, TrainwrightError
from trainwright.inputs.tables import Table
from trainwright.inputs.text import open_text
from trainwright.jobs.bundle import Bundle, Fault, Progress, Result, Trained
from trainwright.jobs.evaluation import Evaluator, Serving
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.job import JobSettings
from trainwright.jobs.provider import Handle, Ladder, Provider, Quote
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.training import InnerTrainer, Training
from trainwright.log import get_logger, redact
from trainwright.outer.checkpoints import Checkpoint
from trainwright.outer.run import Run
from trainwright.outer.trainer import OuterTrainer
from trainwright.plugins.hookspecs import hookimpl
from trainwright.plugins.registry import Registry
from trainwright.portable.dialects import DIALECTS, parse_call
from trainwright.portable.digest import derive_seed
from trainwright.portable.rollout import Rollout, Solution
from trainwright.portable.tools import Tool
from trainwright.portable.turns import Message, Policy, ToolCall, Turn
from trainwright.running.budget import charge, check_budget
from trainwright.running.runner import run_bundle
from trainwright.settings.layers import load_settings
from trainwright.settings.schema import Settings
from trainwright.store.records import Group
from trainwright.tasks.family import Family, Item, Level
from trainwright.tasks.models import download_model
from trainwright.tasks.task import Limits, Model, Task
from trainwright.tasks.world import WorldFamily, four_levels
from trainwright.transcript import Transcript

__all__ = [
    "DIALECTS",
    "Agent",
    "Archive",
    "Baseline",
    "Bundle",
    "Checkpoint",
    "ConfigError",
    "Engine",
    "Episode",
    "Evaluator",
    "Family",
    "Fault",
    "Group",
    "Handle",
    "InfrastructureFault",
    "InnerTrainer",
    "Item",
    "JobFault",
    "JobFolder",
    "JobSettings",
    "Ladder",
    "Level",
    "Limits",
    "Message",
    "Model",
    "OuterTrainer",
    "OverBudget",
    "Policy",
    "Profile",
    "Progress",
    "Provider",
    "Quote",
    "Recipe",
    "Registry",
    "Result",
    "RewardTerm",
    "Rollout",
    "Run",
    "Serving",
    "Settings",
    "Solution",
    "Table",
    "Task",
    "Tool",
    "ToolCall",
    "Trained",
    "Training",
    "TrainwrightError",
    "Transcript",
    "Turn",
    "WorldFamily",
    "charge",
    "check_budget",
    "derive_seed",
    "download_model",
    "four_levels",
    "get_logger",
    "hookimpl",
    "load_settings",
    "open_text",
    "parse_call",
    "redact",
    "run_bundle",
    "together",
    "with_settings",
]
