"""The Runpod provider's settings, and the account's API key."""

import os
import tomllib
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from trainwright import ConfigError
from trainwright_fleet import FleetConfig

KEY_VARIABLE = "RUNPOD_API_KEY"


class RunpodConfig(FleetConfig):
    api: Literal["rest", "sdk"] = "rest"
    """Whether Runpod is called through its REST API, or through its `runpod` package.

    The package has to be installed, and its GraphQL API ends in 2027.
    """
    base_url: str = Field(default_factory=lambda: os.environ.get("RUNPOD_API_BASE_URL", "https://api.runpod.io"))
    """The address of the API. The default is `RUNPOD_API_BASE_URL` if that is set, and otherwise Runpod's own."""
    image: str = Field(default="runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", pattern=r"^[\w./:@-]+$")
    """The pod's image. It needs python3 with pip, sshd and git."""
    disk_gb: int = Field(default=100, ge=10)
    """The size of the container's disk."""
    min_cuda: str = Field(default="12.8", pattern=r"^\d+\.\d+$")
    """The lowest CUDA version that the host may have."""
    python: str | None = None
    """An interpreter in the image that already has the libraries. If it is set, nothing is installed."""
    ssh_user: str = "root"
    """The user as whom Trainwright logs in to the image."""
    send_hf_token: bool = False
    """Whether jobs get your Hugging Face token, which gated and private models need."""

    @field_validator("base_url")
    @classmethod
    def _require_https(cls, url: str) -> str:
        parts = urlsplit(url)
        is_local_http = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "localhost")
        if parts.scheme != "https" and not is_local_http:
            raise ValueError("should start with https://, since the key is sent there.")
        return url.rstrip("/")


def account_key() -> str:
    """Return the API key from the environment, or else from the file that `runpod` or `runpodctl` writes.

    Raises ConfigError if there is no usable key.
    """
    path = Path("~/.runpod/config.toml").expanduser()
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and path.is_file():
        try:
            stored = tomllib.loads(path.read_text("utf-8-sig"))
            key = str(stored.get("apikey") or stored.get("apiKey") or stored["default"]["api_key"]).strip()
        except (ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{path} has neither an apiKey, nor an api_key under [default]: run `runpod config`"
            ) from None
    if not key:
        raise ConfigError(f"set {KEY_VARIABLE} in the environment or in .env, or run `runpod config`")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"the Runpod key has characters that no API key has: check {KEY_VARIABLE} or {path}")
    return key
