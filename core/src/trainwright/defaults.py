"""The only place where the core names plugins: those that it uses by default, and where to install each from."""

TASK = "calc_chain:tiny"
PROVIDER = "local"
INNER_TRAINER = "torch"
EVALUATOR = "torch"
OUTER_TRAINER = "local"
AGENT = "reference"
ENVIRONMENT = "python"
CALL_FORMAT = "qwen_json"
REWARD_WEIGHTS = {"validation": 0.35, "job_quality": 0.60, "train_speed": 0.05}

ENDPOINT_AGENT = "openai"
"""The agent that is meant when the settings give `agent.model` or `agent.base_url` without `agent.type`."""
DATA_FILE_FAMILY = "dataset"
"""The family that is meant when a task is given as a data file."""
EXPORTING_TRAINER = "prime-rl"
"""The inner trainer whose format `export job` writes."""
EVALUATOR_OF_TRAINER = {"prime-rl": "vllm"}
"""The inner trainers whose models are scored by another evaluator than the default one."""
VIEW_COMMAND = "view"
"""The command that is suggested for looking at a result."""
COMPARE_COMMAND = "compare"
"""The command that is suggested for finding out what a run has taught the agent."""

COMMANDS_BY_PURPOSE = {
    "Train an agent": ["run", "train", "simulate", "baselines"],
    "Get a model from your own data": ["improve", "predict", "check-model"],
    "Write a job yourself, or with a coding agent": ["init", "validate", "experiment", "submit", "retry", "mcp"],
    "Look at the results": ["view", "runs", "show", "status", "costs", "report", "export"],
    "Check whether a result is real": ["evaluate", "compare", "headroom", "controls", "noise", "rescore", "choices"],
    "Manage machines and storage": ["setup", "worker", "pods", "benchmark", "prune", "tinker-checkpoints"],
    "Inspect or extend the installation": ["doctor", "config", "tasks", "plugins", "new"],
}
"""The sections of `trainwright --help`. Any other command is listed after them."""

_FAMILIES = "calc_chain persona_hops unit_ladder ledger_audit meeting_slot triage code_repair reasoning_gym dataset"
INSTALL_HINTS: dict[str, dict[str, list[str]]] = {
    **{f"task_families/{name}": {"task_family": [name]} for name in _FAMILIES.split()},
    **{f"providers/{name}": {"provider": [name]} for name in ("local", "runpod", "ray", "ssh", "slurm")},
    "providers/mock": {"provider": ["mock"], "command": ["simulate"]},
    "providers/fleet": {"ladder": ["ordered", "cheapest_per_job"], "command": ["pods", "benchmark"]},
    "rewards/standard": {"reward": ["validation", "job_quality", "train_speed", "compute_used"]},
    "rewards/strict": {"reward": ["strict_validation", "strict_job_quality", "strict_token_cost"]},
    "plugins/agents": {"agent": ["openai", "reference", "search"]},
    "plugins/call-formats": {"call_format": ["qwen_xml", "llama_json", "gemma4", "function_gemma", "olmo", "lfm2"]},
    "plugins/mcp": {"agent": ["command"], "command": ["mcp"]},
    "plugins/models": {"command": ["check-model"]},
    "plugins/evidence": {"command": ["evaluate", "compare", "headroom", "controls", "noise", "rescore", "choices"]},
    "plugins/improve": {"command": ["improve", "predict", "export model"]},
    "plugins/prime-rl": {"inner_trainer": ["prime-rl"], "evaluator": ["vllm"]},
    "plugins/tinker": {"outer_trainer": ["tinker"], "command": ["tinker-checkpoints"]},
    "plugins/torch": {"inner_trainer": ["torch"], "evaluator": ["torch"], "outer_trainer": ["local"]},
    "plugins/verifiers": {"environment": ["verifiers"], "task_family": ["verifiers"]},
    "plugins/viewer": {"command": ["view", "report"]},
}
"""Each folder of the Trainwright repository that holds plugins, with the names of its plugins by kind."""

OUTER_SETTINGS_OF_PLUGINS = {"wandb_project": ("trainwright-wandb", "plugins/wandb")}
"""The `[outer]` keys that do nothing without a certain plugin, each with that plugin's distribution and folder."""
