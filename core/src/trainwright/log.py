"""Structured logging, and the removal of secrets from text that is printed or stored."""

import logging
import os
import re
from typing import Any

import structlog

LOGGER = "trainwright"
_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8

logging.getLogger(LOGGER).addHandler(logging.NullHandler())


def redact(text: str, *secrets: str) -> str:
    """Replace the given secrets, and the value of every environment variable that is named like a key or a token."""
    from_environment = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in (*secrets, *from_environment):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[secret]")
    return text


def _redact_line(logger: object, method: str, line: Any) -> str:
    return redact(line)


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """Return a logger that passes JSON lines to the standard `trainwright` logger. It changes no global setting."""
    logger: structlog.stdlib.BoundLogger = structlog.wrap_logger(
        logging.getLogger(f"{LOGGER}.{name}"),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.contextvars.merge_contextvars,
            structlog.stdlib.add_log_level,
            structlog.stdlib.add_logger_name,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
            _redact_line,
        ],
    )
    return logger
