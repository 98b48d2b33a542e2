"""Assembles the viewer's HTML and JavaScript from `static/`, and finds the Plotly library."""

import importlib.util
from importlib import resources
from pathlib import Path

# These files are joined into one script, so they share a scope. app.js starts the viewer and must be last.
_SHARED_SCRIPTS = ("format", "patch", "elements", "address", "source", "charts", "position", "updates")
_RUN_SCRIPTS = ("lists", "spending", "run", "choices", "step")
_OTHER_VIEW_SCRIPTS = ("stages", "episode", "items", "improve", "timeline", "fleet")
_SCRIPTS = (*_SHARED_SCRIPTS, *_RUN_SCRIPTS, *_OTHER_VIEW_SCRIPTS, "app")
_BASE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"


def app_script() -> str:
    """Return all of the viewer's own JavaScript as one script."""
    sources = [_read_static(f"{name}.js") for name in _SCRIPTS]
    return "\n".join(['"use strict";', *sources])


def plotly_path() -> Path:
    """Return the path of plotly.min.js in Plotly's Python package, without importing that package."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def html_document(script_policy: str, script_tags: str) -> str:
    """Return the viewer's HTML page. `script_policy` holds the Content-Security-Policy rules that allow the scripts."""
    return _read_static("page.html").format(
        policy=f"{_BASE_POLICY}; {script_policy}", style=_read_static("style.css"), scripts=script_tags
    )


def _read_static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")
