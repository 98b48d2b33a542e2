"""Forwards to the package `trainwright_improve`, so that programs can import it as `trainwright.tuning`."""

try:
    import trainwright_improve
except ModuleNotFoundError as error:
    error.add_note(
        "trainwright.tuning needs trainwright-improve. In a Trainwright clone: pip install ./plugins/improve"
    )
    raise

from trainwright_improve import *  # noqa: F403

__all__ = trainwright_improve.__all__
