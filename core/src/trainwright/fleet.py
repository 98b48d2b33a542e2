"""Forwards to the package `trainwright_fleet`, so that programs can import it as `trainwright.fleet`."""

try:
    import trainwright_fleet
except ModuleNotFoundError as error:
    error.add_note("trainwright.fleet needs trainwright-fleet. In a Trainwright clone: pip install ./providers/fleet")
    raise

from trainwright_fleet import *  # noqa: F403

__all__ = trainwright_fleet.__all__
