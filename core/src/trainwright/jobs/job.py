"""A job: the files and settings of a workspace, frozen for training."""

from collections.abc import Mapping
from typing import Self

import tomlkit

from trainwright.inputs.tables import Table
from trainwright.jobs.settings import JobSettings
from trainwright.rollout.digest import digest

JOB_FILE = "job.toml"


class Job(Table):
    """The files that are trained on, by path, and the settings that their job.toml holds."""

    files: dict[str, str]
    settings: JobSettings

    @classmethod
    def freeze(cls, files: Mapping[str, str], settings: JobSettings) -> Self:
        """Make a job without validating it.

        job.toml is written again from the settings, so that a change of its comments or order makes no new job.
        """
        return cls(files={**files, JOB_FILE: _canonical_toml(settings)}, settings=settings)

    @property
    def hash(self) -> str:
        """A short hash of the files. Equal jobs have equal hashes."""
        return digest(self.files)[:16]


def _canonical_toml(settings: JobSettings) -> str:
    document = tomlkit.document()
    document.update(settings.model_dump(exclude_none=True, exclude={"rubric", "prime_rl", "stage"}))
    document["rubric"] = dict(sorted(settings.rubric.items()))
    options = [f"{key} = {tomlkit.item(value).as_string()}\n" for key, value in sorted(settings.prime_rl.items())]
    text = f"{document.as_string()}\n[prime_rl]\n{''.join(options)}"
    if settings.stage:
        stages = [stage.model_dump(mode="json", exclude_none=True) for stage in settings.stage]
        text += "\n" + tomlkit.dumps({"stage": stages}, sort_keys=True)
    return text
