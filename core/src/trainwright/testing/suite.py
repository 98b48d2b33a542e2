"""What all the suites share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.jobs.environments import PlainPython
from trainwright.jobs.problem import Verdict
from trainwright.jobs.validation.validator import validate_files
from trainwright.registry import Registry
from trainwright.rollout.concurrency import run_blocking
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task
from trainwright.testing import fakes as toys


class Suite:
    kind: ClassVar[str]
    plugin: ClassVar[Any]
    """The class under test."""
    config: Mapping[str, Any] = {}
    """The plugin's config table. A fixture may set it on the instance."""

    @pytest.fixture(autouse=True)
    def _own_folder(self, tmp_path: Path) -> None:
        self.folder = tmp_path

    def test_it_is_registered_by_an_installed_package(self) -> None:
        assert Registry().get(self.kind, self.plugin.name) is self.plugin

    def table(self) -> dict[str, Any]:
        return {"type": self.plugin.name, **self.config}

    def build(self, *arguments: Any) -> Any:
        return self.plugin(self.plugin.Config(**self.config), *arguments)

    def validate(self, files: Mapping[str, str], family: Family, task: Task) -> Verdict:
        """Validate a workspace for the toy trainer."""
        return run_blocking(validate_files(files, family, task, toys.ToyTrainer(), PlainPython()))

    def engine(self, **tables: Any) -> Engine:
        """An engine in which everything but these tables is a toy."""
        toy = {"type": "toy"}
        defaults = {"task": "toy", "provider": toy, "inner": toy, "evaluator": toy, "reward": {"weights": {"toy": 1}}}
        settings = {"home": self.folder / "home", "eval": {"seed": "conformance"}, **defaults, **tables}
        return Engine(Settings.model_validate(settings), registry=Registry([toys]))
