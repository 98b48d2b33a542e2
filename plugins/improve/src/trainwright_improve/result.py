"""The result of `improve`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainwright import Episode, wilson_interval, write_atomically
from trainwright_improve.explanation import Explanation


@dataclass(frozen=True)
class OfficialScore:
    """The chosen model's score on the user's own test file. The fields are those of `test` in `improve --json`."""

    score: float
    interval: tuple[float, float]
    items: int
    untrained_score: float
    untrained_items: int
    """The untrained model is scored on fewer items if all of them would take too long."""


@dataclass(frozen=True)
class Improvement:
    """The episode that `improve` played, and what was found out about its model afterwards."""

    episode: Episode
    test: OfficialScore | None = None
    explanation: Explanation | None = None
    warnings: tuple[str, ...] = ()

    @property
    def improved(self) -> bool:
        """Whether the 95% interval of the uplift lies above zero."""
        interval = self.episode.uplift_ci
        return interval is not None and interval[0] > 0

    @property
    def post_ci(self) -> tuple[float, float] | None:
        """A 95% interval for the trained model's score, if a model was scored."""
        result = self.episode.result
        return wilson_interval(result.scores) if result and result.scores else None

    @property
    def adapter(self) -> str | None:
        """The folder of the trained weights, if the model improved. A simulated job has no weights."""
        if not self.improved or self.episode.weights != "stored":
            return None
        return str(Path(self.episode.path, "adapter"))

    @property
    def job(self) -> str | None:
        """The folder of the job that trained the model, if the model improved."""
        if not self.improved:
            return None
        folder = Path(self.episode.path)
        if self.episode.chosen:
            folder = folder / "experiments" / str(self.episode.chosen)
        return str(folder / "workspace")

    def save(self, home: Path) -> None:
        """Store the findings that the episode's record lacks, for the viewer. The file holds no item of any split."""
        explanation = asdict(self.explanation) if self.explanation else None
        if explanation:
            del explanation["mistakes"]  # These quote the test items, and a report that shows this file may be shared.
        findings = {
            "improved": self.improved,
            "post_ci": self.post_ci,
            "test": asdict(self.test) if self.test else None,
            "explanation": explanation,
            "warnings": self.warnings,
        }
        write_atomically(home / "improve" / "results" / f"{self.episode.id}.json", json.dumps(findings, indent=1))

    def as_json(self) -> dict[str, Any]:
        """Return the JSON object that `improve --json` prints."""
        return {
            **self.episode.summary(),
            "improved": self.improved,
            "post_ci": self.post_ci,
            "adapter": self.adapter,
            "job": self.job,
            "test": asdict(self.test) if self.test else None,
            "explanation": asdict(self.explanation) if self.explanation else None,
            "warnings": list(self.warnings),
        }
