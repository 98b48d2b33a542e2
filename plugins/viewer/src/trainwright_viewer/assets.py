"""The page's own files, and the chart library from its package."""

import importlib.util
from importlib import resources
from pathlib import Path

_SCRIPTS = ("elements", "source", "charts", "lists", "run", "step", "episode", "fleet", "app")
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")


def script() -> str:
    return "\n".join(['"use strict";', *(_static(f"{name}.js") for name in _SCRIPTS)])


def chart_library() -> Path:
    """Plotly's package is only found, not imported."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def document(policy: str, scripts: str) -> str:
    return _static("page.html").format(policy=f"{POLICY}; {policy}", style=_static("style.css"), scripts=scripts)
