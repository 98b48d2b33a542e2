"""From a task to a better small model that is ready to use. Each function does the work of one command."""

from trainwright.tuning.exported import export_model, predict
from trainwright.tuning.improving import improve

__all__ = ["export_model", "improve", "predict"]
