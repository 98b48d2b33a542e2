"""The models of trainwright.toml. The config reference is generated from the fields' docstrings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from trainwright import defaults
from trainwright.inputs.tables import Key, Table, flatten, validate
from trainwright.plugin import Plugin

TASK_FILE_SUFFIXES = (".toml", ".json")
DATA_FILE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")
STAGES_PATTERN = r"^\w+(\+\w+)*$"
PLUGIN_TABLES = {
    "agent": "agent",
    "provider": "provider",
    "inner": "inner_trainer",
    "evaluator": "evaluator",
    "outer": "outer_trainer",
}
"""The tables that select a plugin, each with the kind of plugin that it selects."""


class Selection(Table):
    """A table that selects a plugin by `type`. Its undeclared keys are that plugin's config."""

    model_config = ConfigDict(extra="allow")
    type: str


class AgentSelection(Selection):
    """The `[agent]` table."""

    type: str = defaults.AGENT
    """The agent that writes the job. The default is `reference`, or `openai` if `model` or `base_url` is set."""

    @model_validator(mode="before")
    @classmethod
    def _use_the_endpoint_agent_if_a_model_is_given(cls, table: Any) -> Any:
        if isinstance(table, dict) and ("model" in table or "base_url" in table):
            return {"type": defaults.ENDPOINT_AGENT, **table}
        return table


class ProviderSelection(Selection):
    """The `[provider]` table."""

    type: str = defaults.PROVIDER
    """The provider on which jobs run."""


class InnerSelection(Selection):
    """The `[inner]` table, which selects the trainer of the small model."""

    type: str = defaults.INNER_TRAINER
    """The trainer of the small model."""


class EvaluatorSelection(Selection):
    """The `[evaluator]` table."""

    type: str = defaults.EVALUATOR
    """The program that scores the small model. The default is `torch`, or `vllm` if the trainer is `prime-rl`."""


class OuterSelection(Selection):
    """The `[outer]` table, which selects the trainer of the agent and describes a run."""

    type: str = defaults.OUTER_TRAINER
    """The trainer of the agent."""
    tasks: tuple[str, ...] = ()
    """The tasks to train on, which are taken in turn, one for each group. The default is the top-level `task`.

    In a config file, an entry here or in `held_out` may be a pattern such as `tasks/*.toml`.
    """
    held_out: tuple[str, ...] = ()
    """The tasks that the agent is scored on but never trained on."""
    steps: int = Field(default=10, ge=1)
    """The step at which the run stops."""
    held_out_every: int = Field(default=5, ge=1)
    """The number of steps between held-out scores. The last step is always scored too."""
    max_job_steps: int = Field(default=0, ge=0)
    """Each task's `max_steps` is lowered to this number. With 0, the tasks keep their own limits."""
    training_seed: int | None = Field(default=None, ge=0, lt=2**53)
    """One training seed for all jobs, so that equal jobs are trained only once.

    By default, each group gets a new seed.
    """
    start_from: str | None = Field(default=None, min_length=1)
    """The checkpoint of an earlier run that this run starts from, which is called a warm start."""
    wandb_project: str | None = Field(default=None, min_length=1)
    """The Weights & Biases project that also receives the metrics. It needs `pip install wandb`."""


class RewardSettings(Table):
    """The `[reward]` table."""

    weights: dict[str, float] = Field(default=defaults.REWARD_WEIGHTS, min_length=1)
    """The weight of each reward term. Any registered term may be named, and the weights are not normalised."""
    terms: dict[str, dict[str, Any]] = {}
    """The settings of each reward term, in a table named after the term."""
    no_submission: float = -0.1
    """The reward of an agent that never submits a job."""
    disclose: Literal["summary", "full"] = "summary"
    """With `full`, the agent's instructions give the reward's weights and formulas."""


class EpisodeSettings(Table):
    """The `[episode]` table, which limits the agent's work."""

    workspace: Literal["auto", "blank", "starter"] = "auto"
    """The files that the agent starts with.

    `auto` means `starter` for the `search` agent and for a brief prompt, and otherwise `blank`.
    """
    max_attempts: int = Field(default=3, ge=1, le=100)
    """How many times the agent may try to submit a job."""
    max_turns: int = Field(default=40, ge=1, le=1000)
    """How many replies the agent may give for each of the task's `max_jobs`.

    For a coding agent, each tool call counts as a reply.
    """
    max_nudges: int = Field(default=2, ge=0, le=100)
    """How many times an agent that replies without a tool call is reminded. The next such reply ends its work."""
    dev_examples: int = Field(default=3, ge=0, le=20)
    """How many solved examples the instructions show."""
    submit_best: bool = False
    """Whether the best experiment is submitted for an agent that stops without submitting."""
    max_seconds: float | None = Field(default=None, gt=0, exclude_if=lambda seconds: seconds is None)
    """How long the agent may work, including its experiments.

    Time in which the command was suspended does not count. At the limit, running experiments are cancelled, and the
    stop reason is `time_limit`.
    """


class EvalSettings(Table):
    """The `[eval]` table."""

    seed: str | None = Field(default=None, min_length=1)
    """The secret from which all splits are drawn. It may be any text. By default, each home generates its own."""
    split: Literal["hidden", "test"] = "hidden"
    """The split on which episodes are scored. `test` is kept for reported results, so `train` refuses it."""


class BudgetSettings(Table):
    """The `[budget]` table: the caps for one episode, for one run and for the whole home."""

    episode_usd: float = Field(default=2.0, ge=0)
    """The cap on one episode's agent calls and its jobs' pod time.

    An episode that reaches the cap is scored as it stands.
    """
    episode_tokens: int = Field(default=2_000_000, ge=1)
    """The cap on the input and output tokens of one episode's agent calls.

    An episode that reaches the cap is scored as it stands.
    """
    run_usd: float | None = Field(default=None, ge=0)
    """The cap on one `train` run, including every time that it is resumed."""
    total_usd: float | None = Field(default=None, ge=0)
    """The cap on everything that the home spends."""
    unknown_costs: Literal["stop", "allow"] = Field(default="stop", exclude_if=lambda value: value == "stop")
    """What happens under `run_usd` or `total_usd` if an agent's cost can be neither known nor estimated."""


class GridSettings(Table):
    """The `[grid]` table: the hyperparameters that `headroom` and the baselines of `compare` try in all combinations.

    A new agent with `outer.interface = "hyperparameters"` starts by imitating random draws from them.
    """

    stages: tuple[Annotated[str, Field(pattern=STAGES_PATTERN)], ...] = Field(
        default=("sft", "grpo", "sft+grpo"), min_length=1
    )
    """The methods of a job in order, joined by a plus sign. A task skips those that it does not allow."""
    steps_percents: tuple[Annotated[int, Field(ge=1, le=100)], ...] = Field(default=(25, 100), min_length=1)
    """The job's steps, as percentages of the most that the task allows."""
    learning_rates: tuple[Annotated[float, Field(gt=0)], ...] = Field(default=(0.0003, 0.001, 0.003), min_length=1)
    """The learning rates of the first stage. Later stages use a tenth."""
    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field(default=(4, 32), min_length=1)
    """The ranks of the LoRA adapter."""
    rubric_weights: tuple[Annotated[float, Field(ge=0)], ...] = Field(default=(0.0, 0.5), min_length=1)
    """The weights of partial credit in a `grpo` stage."""


class Settings(Table):
    """All settings. `load_settings` reads them from files and the environment."""

    home: Path = Path("runs")
    """The folder that stores all results."""
    task: str = defaults.TASK
    """The task: a family, `FAMILY:LEVEL`, a task file or a data file."""
    base_model: str | None = None
    """A Hugging Face id or a folder, which replaces the task's own small models."""
    seed: int = Field(default=0, ge=0, lt=2**53)
    """The seed of the scripted agents, the training and the outer loop."""
    agent: AgentSelection = AgentSelection()
    episode: EpisodeSettings = EpisodeSettings()
    reward: RewardSettings = RewardSettings()
    provider: ProviderSelection = ProviderSelection()
    inner: InnerSelection = InnerSelection()
    evaluator: EvaluatorSelection = EvaluatorSelection()
    eval: EvalSettings = EvalSettings()
    outer: OuterSelection = OuterSelection()
    budget: BudgetSettings = BudgetSettings()
    grid: GridSettings = GridSettings()

    _sources: dict[Key, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _use_the_trainers_own_evaluator(cls, table: Any) -> Any:
        match table:
            case {"inner": {"type": str(trainer)}} if trainer in defaults.EVALUATOR_OF_TRAINER:
                evaluator = table.get("evaluator", {})
                if isinstance(evaluator, dict):
                    return {**table, "evaluator": {"type": defaults.EVALUATOR_OF_TRAINER[trainer], **evaluator}}
        return table

    @classmethod
    def from_table(cls, table: Mapping[str, Any], sources: Mapping[Key, str]) -> Self:
        """Validate a table, and remember the file, variable or flag that set each key. Raises ConfigError."""
        settings = validate(cls, table, lambda key: _source_of(key, sources))
        empty_tables = {key for key, value in flatten(table) if value == {}}
        settings._sources = {key: source for key, source in sources.items() if key not in empty_tables}
        return settings

    def source(self, key: Key) -> str:
        """Return the file, variable or flag that set a key, or "default"."""
        return _source_of(key, self._sources)

    def config_for(self, plugin: type[Plugin], table: str) -> Table:
        """Return the config that the named table gives this plugin. Raises ConfigError for an invalid key."""
        selection = getattr(self, table)
        return validate(plugin.Config, selection.model_extra, self.source, (table,), type(selection).model_fields)


def _source_of(key: Key, sources: Mapping[Key, str]) -> str:
    """Return the last source that set the key itself, a key inside it, or a table around it."""
    for given, source in reversed(list(sources.items())):
        shared = min(len(given), len(key))
        if given[:shared] == key[:shared]:
            return source
    return "default"
