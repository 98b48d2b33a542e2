"""Requires the members by path in a checkout, and by version in a wheel built from the sdist."""

import tomllib
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
MEMBERS = {
    "trainwright-core": "core",
    "trainwright-calc-chain": "task_families/calc_chain",
    "trainwright-persona-hops": "task_families/persona_hops",
    "trainwright-unit-ladder": "task_families/unit_ladder",
    "trainwright-ledger-audit": "task_families/ledger_audit",
    "trainwright-meeting-slot": "task_families/meeting_slot",
    "trainwright-triage": "task_families/triage",
    "trainwright-code-repair": "task_families/code_repair",
    "trainwright-dataset": "task_families/dataset",
    "trainwright-reward-strict": "rewards/strict",
    "trainwright-local": "providers/local",
    "trainwright-mock": "providers/mock",
    "trainwright-reward-standard": "rewards/standard",
    "trainwright-agents": "plugins/agents",
    "trainwright-torch": "plugins/torch",
    "trainwright-viewer": "plugins/viewer",
    "trainwright-fleet": "providers/fleet",
    "trainwright-evidence": "plugins/evidence",
    "trainwright-improve": "plugins/improve",
    "trainwright-wandb": "plugins/wandb",
    "trainwright-call-formats": "plugins/call-formats",
    "trainwright-models": "plugins/models",
    "trainwright-mcp": "plugins/mcp",
}
EXTRAS = {
    "runpod": {"trainwright-runpod": "providers/runpod", "trainwright-prime-rl": "plugins/prime-rl"},
    "ray": {"trainwright-ray": "providers/ray"},
    "ssh": {"trainwright-ssh": "providers/ssh"},
    "slurm": {"trainwright-slurm": "providers/slurm"},
    "prime-rl": {"trainwright-prime-rl": "plugins/prime-rl"},
    "tinker": {"trainwright-tinker": "plugins/tinker"},
    "verifiers": {"trainwright-verifiers": "plugins/verifiers"},
    "reasoning-gym": {"trainwright-reasoning-gym": "task_families/reasoning_gym"},
}


def require(members: dict[str, str]) -> list[str]:
    return [
        f"{name} @ {(ROOT / folder).as_uri()}" if (ROOT / folder).is_dir() else f"{name}=={VERSION}"
        for name, folder in members.items()
    ]


extras = {extra: require(members) for extra, members in EXTRAS.items()}
everything = sorted({requirement for requirements in extras.values() for requirement in requirements})
setup(install_requires=require(MEMBERS), extras_require={**extras, "all": everything})
