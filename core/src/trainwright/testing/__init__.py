"""A pytest conformance suite for each kind of plugin. The suites need pytest, but no other plugin.

To use a suite, subclass it in a test file and name the plugin's class:

    class TestMine(FamilySuite):
        plugin = MyFamily
"""

import importlib.util

# A job's process imports `fakes` from this package, and the machine that it runs on may not have pytest.
if importlib.util.find_spec("pytest"):
    import pytest

    # With this, a failed assertion in a suite shows its values, as it would in a test file.
    pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("suite", "families", "jobs", "episodes")))

    from trainwright.testing.episodes import AgentSuite, CommandSuite, OuterTrainerSuite, RewardSuite, record
    from trainwright.testing.families import FamilySuite
    from trainwright.testing.jobs import EvaluatorSuite, InnerTrainerSuite, LadderSuite, ProviderSuite

__all__ = [
    "AgentSuite",
    "CommandSuite",
    "EvaluatorSuite",
    "FamilySuite",
    "InnerTrainerSuite",
    "LadderSuite",
    "OuterTrainerSuite",
    "ProviderSuite",
    "RewardSuite",
    "record",
]
