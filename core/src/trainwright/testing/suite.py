"""The base class of the conformance suites."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest

from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.problem import Verdict
from trainwright.jobs.validation.validator import validate_files
from trainwright.registry import Registry
from trainwright.rollout.concurrency import run_blocking
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task
from trainwright.testing import fakes


class Suite:
    """The tests and helpers that every kind of plugin shares. Each test has an empty folder, `self.folder`."""

    kind: ClassVar[str]
    """The kind of plugin that the suite tests, as the registry names it."""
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
        """Return the settings table that selects the plugin and gives it `config`."""
        return {"type": self.plugin.name, **self.config}

    def build(self, *arguments: Any) -> Any:
        """Create the plugin with `config`, followed by any further arguments that its kind takes."""
        return self.plugin(self.plugin.Config(**self.config), *arguments)

    def validate(self, files: Mapping[str, str], family: Family, task: Task) -> Verdict:
        """Validate a workspace for the toy trainer."""
        environment_type = environment_type_of(task, Registry())
        return run_blocking(validate_files(files, family, task, fakes.ToyTrainer(), environment_type))

    def engine(self, **tables: Any) -> Engine:
        """Return an engine that uses the toy plugins, except where the given settings tables select others."""
        toy_settings = {
            "home": self.folder / "home",
            "task": "toy",
            "provider": {"type": "toy"},
            "inner": {"type": "toy"},
            "evaluator": {"type": "toy"},
            "reward": {"weights": {"toy": 1}},
            "eval": {"seed": "conformance"},
        }
        return Engine(Settings.model_validate(toy_settings | tables), registry=Registry([fakes]))
