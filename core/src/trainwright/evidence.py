"""Forwards to the package `trainwright_evidence`, so that programs can import it as `trainwright.evidence`."""

try:
    import trainwright_evidence
except ModuleNotFoundError as error:
    error.add_note(
        "trainwright.evidence needs trainwright-evidence. In a Trainwright clone: pip install ./plugins/evidence"
    )
    raise

from trainwright_evidence import *  # noqa: F403

__all__ = trainwright_evidence.__all__
