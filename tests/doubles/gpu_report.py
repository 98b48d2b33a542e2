"""Writes the report of `pytest -m gpu`, which a user can attach to a bug."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

REPORT = "gpu-report.txt"
_PACKAGES = ("trainwright-core", "torch", "transformers", "peft")
_GPU_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]


def write_gpu_report(reports, root):
    """Write a line for each of pytest's reports into the folder `root`, and return the file."""
    gpus = subprocess.run(_GPU_QUERY, capture_output=True, text=True).stdout if shutil.which("nvidia-smi") else ""
    lines = [
        f"{platform.system()} {platform.release()} on {platform.machine()}, Python {platform.python_version()}",
        ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES),
        gpus.strip() or "nvidia-smi lists no GPU",
        "",
    ]
    for report in sorted(reports, key=lambda report: report.nodeid):
        lines.append(f"{report.outcome:8}{report.duration:4.0f} s  {report.nodeid.rpartition('::')[2]}")
        details = [str(value) for _, value in report.user_properties]
        if report.skipped:
            details.append(report.longrepr[2])
        elif report.failed:
            details += [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")][:3]
        lines += [f"{'':16}{detail[:200]}" for detail in details]
    text = "\n".join(lines).replace(str(root), ".").replace(str(Path.home()), "~")
    (root / REPORT).write_text(f"{text}\n", "utf-8")
    return root / REPORT
