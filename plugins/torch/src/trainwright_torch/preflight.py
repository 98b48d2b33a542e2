"""The check that the trainer and the evaluator run before a machine takes jobs."""

import importlib

from trainwright_torch.config import Runtime


def check_installation(runtime: Runtime) -> str:
    """Check that the libraries import and that the configured device works, and return a line that says so.

    Raises InfrastructureFault if the device is missing or broken.
    """
    from trainwright_torch.devices import check_device

    # This imports transformers and PEFT, so that a broken installation fails here and not in the first job.
    importlib.import_module("trainwright_torch.learner")
    return check_device(runtime.device)
