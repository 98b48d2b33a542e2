"""The errors whose messages are written for a person. Any other exception is a bug."""


class TrainwrightError(Exception):
    """A request was refused or an operation failed. The command line exits with status 1."""


class ConfigError(TrainwrightError):
    """A flag, a setting or an input file is wrong. The command line exits with status 2."""


class JobFault(TrainwrightError):
    """A job failed because of its own code or settings. The failure counts against the agent."""


class InfrastructureFault(TrainwrightError):
    """A machine or a service failed. The failure never counts against the agent."""


class OverBudget(TrainwrightError):
    """The budget of the run or of the home is used up. The failure never counts against the agent."""
