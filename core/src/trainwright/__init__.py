"""Trainwright trains an AI to train AIs. These names are the public API. The modules that define them are not."""

from trainwright.archive import Archive
from trainwright.chat_template import ChatTemplate
from trainwright.check import Check
from trainwright.cli.options import with_settings
from trainwright.config.layers import load_settings
from trainwright.config.schema import (
    AgentSelection,
    BudgetSettings,
    EpisodeSettings,
    EvalSettings,
    EvaluatorSelection,
    GridSettings,
    InnerSelection,
    OuterSelection,
    ProviderSelection,
    RewardSettings,
    Settings,
)
from trainwright.disk import new_folder, write_atomically
from trainwright.engine import Engine
from trainwright.episodes.agent import Agent, profile_of
from trainwright.episodes.hyperparameter_policy import HyperparameterPolicy
from trainwright.episodes.reward import Reward, RewardTerm
from trainwright.episodes.scoring import Evaluation, GradedAnswer, read_answers
from trainwright.episodes.session import EpisodeSession
from trainwright.errors import ConfigError, InfrastructureFault, JobFault, OverBudget, TrainwrightError
from trainwright.hookspecs import Register, hookimpl
from trainwright.inputs.tables import Table
from trainwright.inputs.text import open_text
from trainwright.interval import paired_interval, wilson_interval
from trainwright.jobs.bundle import Bundle, gpu_is_large_enough
from trainwright.jobs.checkpoints import JobCheckpoints, TrainingHistory
from trainwright.jobs.environments import EnvironmentType
from trainwright.jobs.evaluation import Attempt, Evaluator, Serving, attempt_items
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.hyperparameters import Hyperparameters, grid_points
from trainwright.jobs.job import Job
from trainwright.jobs.options import Option
from trainwright.jobs.problem import Problem, Verdict
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.result import Fault, Progress, Result, Trained
from trainwright.jobs.runner import run_bundle
from trainwright.jobs.settings import GrpoStage, JobSettings, SftStage, Stage, StoredStage
from trainwright.jobs.trainer import InnerTrainer, JobSize
from trainwright.jobs.training import Training, TrainingContext
from trainwright.jobs.validation.validator import check_sandbox
from trainwright.json_lines import JsonLinesReader, parse_json_lines, read_json_lines
from trainwright.log import get_logger, redact
from trainwright.outer.checkpoints import Checkpoint
from trainwright.outer.range import Range
from trainwright.outer.run import Run
from trainwright.outer_trainer import OuterTrainer
from trainwright.plugin import Plugin
from trainwright.records.episode import Baseline, Episode, Experiment, Profile, Status
from trainwright.records.step import Group, Step
from trainwright.registry import Entry, Registry
from trainwright.rollout.call_formats import CallFormat, ParsedReply, parse_call
from trainwright.rollout.concurrency import together, wait_for
from trainwright.rollout.demonstrations import Demonstration, Exchange
from trainwright.rollout.dialects import DIALECTS, Dialect
from trainwright.rollout.digest import derive_seed, digest
from trainwright.rollout.environment import Environment, EnvironmentFault, RolloutState, Scored
from trainwright.rollout.loop import Call, Example, Rollout, Rules, Solution, ToolError
from trainwright.rollout.messages import Chooser, Message, Policy, ToolCall, Turn
from trainwright.rollout.tools import Parameter, Tool
from trainwright.sandbox.isolated import FunctionCall, run_isolated
from trainwright.sandbox.libraries import Libraries
from trainwright.sandbox.python_environment import Guest
from trainwright.scheduler.budget import charge, check_budget
from trainwright.scheduler.provider import Handle, Ladder, Provider, Quote
from trainwright.store.database import Database
from trainwright.store.home import Home
from trainwright.store.ledger import Ledger, Payer
from trainwright.store.queue import QueuedJob
from trainwright.store.timings import Timings
from trainwright.stored import Stored
from trainwright.tasks.family import Family, Item, Level, Split
from trainwright.tasks.loading import installed_libraries
from trainwright.tasks.models import (
    adapter_base,
    current_revision,
    download_model,
    installed_call_formats,
    locate_model,
)
from trainwright.tasks.task import Limits, Model, Task
from trainwright.tasks.world import WorldFamily, four_levels
from trainwright.transcript import Transcript

__all__ = [
    "DIALECTS",
    "Agent",
    "AgentSelection",
    "Archive",
    "Attempt",
    "Baseline",
    "BudgetSettings",
    "Bundle",
    "Call",
    "CallFormat",
    "ChatTemplate",
    "Check",
    "Checkpoint",
    "Chooser",
    "ConfigError",
    "Database",
    "Demonstration",
    "Dialect",
    "Engine",
    "Entry",
    "Environment",
    "EnvironmentFault",
    "EnvironmentType",
    "Episode",
    "EpisodeSession",
    "EpisodeSettings",
    "EvalSettings",
    "Evaluation",
    "Evaluator",
    "EvaluatorSelection",
    "Example",
    "Exchange",
    "Experiment",
    "Family",
    "Fault",
    "FunctionCall",
    "GradedAnswer",
    "GridSettings",
    "Group",
    "GrpoStage",
    "Guest",
    "Handle",
    "Home",
    "HyperparameterPolicy",
    "Hyperparameters",
    "InfrastructureFault",
    "InnerSelection",
    "InnerTrainer",
    "Item",
    "Job",
    "JobCheckpoints",
    "JobFault",
    "JobFolder",
    "JobSettings",
    "JobSize",
    "JsonLinesReader",
    "Ladder",
    "Ledger",
    "Level",
    "Libraries",
    "Limits",
    "Message",
    "Model",
    "Option",
    "OuterSelection",
    "OuterTrainer",
    "OverBudget",
    "Parameter",
    "ParsedReply",
    "Payer",
    "Plugin",
    "Policy",
    "Problem",
    "Profile",
    "Progress",
    "Provider",
    "ProviderSelection",
    "QueuedJob",
    "Quote",
    "Range",
    "Recipe",
    "Register",
    "Registry",
    "Result",
    "Reward",
    "RewardSettings",
    "RewardTerm",
    "Rollout",
    "RolloutState",
    "Rules",
    "Run",
    "Scored",
    "Serving",
    "Settings",
    "SftStage",
    "Solution",
    "Split",
    "Stage",
    "Status",
    "Step",
    "Stored",
    "StoredStage",
    "Table",
    "Task",
    "Timings",
    "Tool",
    "ToolCall",
    "ToolError",
    "Trained",
    "Training",
    "TrainingContext",
    "TrainingHistory",
    "TrainwrightError",
    "Transcript",
    "Turn",
    "Verdict",
    "WorldFamily",
    "adapter_base",
    "attempt_items",
    "charge",
    "check_budget",
    "check_sandbox",
    "current_revision",
    "derive_seed",
    "digest",
    "download_model",
    "four_levels",
    "get_logger",
    "gpu_is_large_enough",
    "grid_points",
    "hookimpl",
    "installed_call_formats",
    "installed_libraries",
    "load_settings",
    "locate_model",
    "new_folder",
    "open_text",
    "paired_interval",
    "parse_call",
    "parse_json_lines",
    "profile_of",
    "read_answers",
    "read_json_lines",
    "redact",
    "run_bundle",
    "run_isolated",
    "together",
    "wait_for",
    "wilson_interval",
    "with_settings",
    "write_atomically",
]
