"""The texts from which this plugin writes environments and instructions."""

from importlib import resources
from string import Template


def read_package_file(path: str) -> str:
    return (resources.files("trainwright_verifiers") / path).read_text("utf-8")


def render(name: str, **values: str) -> str:
    """Return a template with each `$key` replaced by its value."""
    return Template(read_package_file(f"templates/{name}.txt")).substitute(values)
