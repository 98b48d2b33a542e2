"""The reward: a weighted sum of terms, each of which depends only on an episode's record."""

import math
from abc import abstractmethod
from collections.abc import Mapping

from trainwright.config.schema import RewardSettings, Settings
from trainwright.config.selection import find_plugin
from trainwright.errors import TrainwrightError
from trainwright.inputs.tables import validate
from trainwright.plugin import Plugin
from trainwright.records.episode import Episode
from trainwright.registry import Registry


class RewardTerm(Plugin):
    """One term of the reward. By default, the agent is shown the subclass's docstring."""

    plugin_kind = "reward"

    @abstractmethod
    def score(self, record: Episode) -> float:
        """Return the term before weighting. The record's status is completed, job_failed, invalid or no_submission."""

    def describe(self, *, full: bool) -> str:
        """Return a sentence for the agent's instructions. Only a `full` description should give numbers."""
        return (self.__doc__ or self.name).strip()


class Reward:
    """The configured terms and their weights."""

    def __init__(self, settings: RewardSettings, terms: Mapping[str, RewardTerm]) -> None:
        self.settings = settings
        self.terms = terms

    def apply(self, record: Episode) -> Episode:
        """Return a copy of the record with its terms and reward. Raises TrainwrightError if a term fails.

        An episode that ended through no fault of the agent's gets neither terms nor a reward.
        """
        if record.status in ("infra_failed", "over_budget", "unfinished"):
            return record.model_copy(update={"terms": None, "reward": None, "reward_settings": self.settings})
        terms = {name: self._score(name, record) for name in self.settings.weights}
        total = math.fsum(self.settings.weights[name] * value for name, value in terms.items())
        reward = self.settings.no_submission if record.status == "no_submission" else total
        return record.model_copy(update={"terms": terms, "reward": reward, "reward_settings": self.settings})

    def describe(self) -> str:
        """Return the list of terms that the agent's instructions show."""
        full = self.settings.disclose == "full"
        lines = []
        for name, weight in self.settings.weights.items():
            if not weight:
                continue
            label = name
            if full:
                label += f" (weight {weight:g})"
            elif weight < 0:
                label += " (counts against you)"
            lines.append(f"- {label}: {self.terms[name].describe(full=full)}")
        if full:
            lines.append(f"- If you never submit, the reward is {self.settings.no_submission:g}.")
        elif self.settings.no_submission < 0:
            lines.append("- Never submitting is penalised.")
        return "\n".join(lines)

    def _score(self, name: str, record: Episode) -> float:
        try:
            value = float(self.terms[name].score(record))
        except Exception as error:
            raise TrainwrightError(f"the reward term {name} failed on episode {record.id}: {error!r}") from error
        if not math.isfinite(value):
            raise TrainwrightError(f"the reward term {name} gave {value} for episode {record.id}")
        return value


def configured_reward(settings: Settings, registry: Registry) -> Reward:
    """Build the reward that the settings describe. Raises ConfigError for an unknown term or an invalid config."""
    terms = {}
    for name in settings.reward.weights | settings.reward.terms:
        key = ("reward", "weights" if name in settings.reward.weights else "terms", name)
        term = find_plugin("reward", name, key, settings, registry)
        config = validate(term.Config, settings.reward.terms.get(name, {}), settings.source, ("reward", "terms", name))
        terms[name] = term(config)
    return Reward(settings.reward, terms)
