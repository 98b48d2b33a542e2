"""trainwright.toml, as models. docs/config.md describes every key."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from trainwright.inputs.tables import Key, Table, validate
from trainwright.plugin import Plugin

TASK_FILES, DATA_FILES = (".toml", ".json"), (".csv", ".tsv", ".jsonl")
"""A task that ends in one of these is a path."""
PLUGIN_TABLES = {
    "agent": "agent",
    "provider": "provider",
    "inner": "inner_trainer",
    "evaluator": "evaluator",
    "outer": "outer_trainer",
}
"""The tables that select a plugin, each with its kind."""


class Selection(Table):
    """A plugin's name. The table's other keys are that plugin's own."""

    model_config = ConfigDict(extra="allow")
    type: str


class AgentSelection(Selection):
    type: str = "reference"

    @model_validator(mode="before")
    @classmethod
    def _a_model_means_an_endpoint(cls, table: Any) -> Any:
        named = isinstance(table, dict) and ("model" in table or "base_url" in table)
        return {"type": "openai", **table} if named else table


class LocalSelection(Selection):
    type: str = "local"


class TorchSelection(Selection):
    type: str = "torch"


class OuterSelection(LocalSelection):
    tasks: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    steps: int = Field(default=10, ge=1)
    held_out_every: int = Field(default=5, ge=1)
    max_job_steps: int = Field(default=0, ge=0)
    training_seed: int | None = Field(default=None, ge=0, lt=2**53)
    start_from: str | None = Field(default=None, min_length=1)
    wandb_project: str | None = Field(default=None, min_length=1)


class RewardSettings(Table):
    weights: dict[str, float] = Field(
        default={"validation": 0.35, "job_quality": 0.60, "train_speed": 0.05}, min_length=1
    )
    terms: dict[str, dict[str, Any]] = {}
    no_submission: float = -0.1
    disclose: Literal["summary", "full"] = "summary"


class EpisodeSettings(Table):
    workspace: Literal["auto", "blank", "starter"] = "auto"
    max_attempts: int = Field(default=3, ge=1, le=100)
    max_turns: int = Field(default=40, ge=1, le=1000)
    max_nudges: int = Field(default=2, ge=0, le=100)
    dev_examples: int = Field(default=3, ge=0, le=20)
    submit_best: bool = False


class EvalSettings(Table):
    seed: str | None = Field(default=None, min_length=1)
    split: Literal["hidden", "test"] = "hidden"


class BudgetSettings(Table):
    episode_usd: float = Field(default=2.0, ge=0)
    episode_tokens: int = Field(default=2_000_000, ge=1)
    run_usd: float | None = Field(default=None, ge=0)
    total_usd: float | None = Field(default=None, ge=0)


class Settings(Table):
    home: Path = Path("runs")
    task: str = "calc_chain:tiny"
    base_model: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**53)
    agent: AgentSelection = AgentSelection()
    episode: EpisodeSettings = EpisodeSettings()
    reward: RewardSettings = RewardSettings()
    provider: LocalSelection = LocalSelection()
    inner: TorchSelection = TorchSelection()
    evaluator: TorchSelection = TorchSelection()
    eval: EvalSettings = EvalSettings()
    outer: OuterSelection = OuterSelection()
    budget: BudgetSettings = BudgetSettings()

    _sources: dict[Key, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _prime_rl_is_scored_by_vllm(cls, table: Any) -> Any:
        match table:
            case {"inner": {"type": "prime-rl"}} if isinstance(evaluator := table.get("evaluator", {}), dict):
                return {**table, "evaluator": {"type": "vllm", **evaluator}}
        return table

    def source(self, key: Key) -> str:
        """The file, variable or flag that gave a key its value."""
        return source_of(key, self._sources)

    def config_for(self, plugin: type[Plugin], table: str) -> Table:
        """Check a selecting table's other keys against its plugin's config model."""
        selection = getattr(self, table)
        return validate(plugin.Config, selection.model_extra, self.source, (table,), type(selection).model_fields)


def source_of(key: Key, sources: dict[Key, str]) -> str:
    related = (source for given, source in reversed(sources.items()) if given[: len(key)] == key[: len(given)])
    return next(related, "default")
