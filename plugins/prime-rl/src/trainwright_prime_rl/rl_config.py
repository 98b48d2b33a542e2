"""Translates a recipe into the `rl.toml` of prime-rl v0.8.0."""

from collections.abc import Mapping
from typing import Any

from trainwright import Recipe

OUTPUT_FOLDER = "outputs"
"""This path is relative, because prime-rl pastes it into a shell command."""

NO_COMPILATION = "None"
"""prime-rl would compile the model in its first step. That takes minutes of the job's time, and only on a new pod."""

_ENGINE_OFFSET = 1
_ENGINE_RPC_OFFSET = 2
_ENV_SERVER_OFFSET = 3
_ROUTER_METRICS_OFFSET = 21_000
PORT_OFFSETS = (0, _ENGINE_OFFSET, _ENGINE_RPC_OFFSET, _ENV_SERVER_OFFSET, _ROUTER_METRICS_OFFSET)
"""prime-rl's servers listen at these distances from a job's base port."""

_SCHEDULE = "trainer.scheduler.type"
_WARMUP_STEPS = "trainer.scheduler.warmup_steps"
_DECAY_STEPS = "trainer.scheduler.decay_steps"


def uses_lora(recipe: Recipe) -> bool:
    return "trainer.model.lora.rank" in recipe.options


def needs_qwen3_renderer(recipe: Recipe) -> bool:
    """Return whether `rl` must parse native tool calls. Any other reply needs only the model's chat template."""
    return recipe.model.dialect == "native" and not recipe.rules.plain


def build_rl_config(recipe: Recipe, package: str, model: str, port: int) -> dict[str, Any]:
    """Return the contents of `rl.toml` as nested dicts.

    `package` is the name of the job's verifiers package, and `model` is the base model's name or folder.
    The servers listen only on loopback, at `port` plus each of PORT_OFFSETS.
    """
    settings = recipe.settings
    context_tokens = recipe.limits.context_tokens
    source = {"name": "job", "env": {"taskset": {"id": package}, "agent": {"runtime": {"type": "subprocess"}}}}
    dotted_config = {
        "output_dir": OUTPUT_FOLDER,
        "max_steps": settings.steps,
        "seq_len": context_tokens,
        "model.name": model,
        "deployment": {"type": "single_node", "gpus_per_node": 2, "num_train_gpus": 1, "num_infer_gpus": 1},
        "ckpt": {},
        "file_monitor": {},
        # Files need no ports and no link between the GPUs. With LoRA, they are also the only way to send weights.
        "weight_broadcast.type": "filesystem",
        "rollout_transport.type": "filesystem",
        "trainer.model.compile": NO_COMPILATION,
        "trainer.ckpt.weights_only": True,
        "trainer.ckpt.weights.save_adapter_separately": uses_lora(recipe),
        "orchestrator.batch_size": settings.batch_size,
        "orchestrator.group_size": settings.group_size,
        "orchestrator.env_server_base_port": port + _ENV_SERVER_OFFSET,
        # If this filter were enforced, it would abort a job whose model solves every item before the last step.
        "orchestrator.post_batch_filters": [{"type": "zero_advantage", "enforce": False}],
        "orchestrator.renderer.name": "qwen3" if needs_qwen3_renderer(recipe) else "default",
        "orchestrator.renderer.enable_thinking": False,
        "orchestrator.model.client.base_url": [f"http://127.0.0.1:{port}/v1"],
        **runnable_options(recipe.options, settings.steps),
        "orchestrator.train.source": [source],
        "inference.seed": recipe.seed % 2**31,
        "inference.backend_port": port + _ENGINE_OFFSET,
        "inference.data_parallel_rpc_port": port + _ENGINE_RPC_OFFSET,
        "inference.server": {"host": "127.0.0.1", "port": port},
        "inference.model.max_model_len": context_tokens,
    }
    return nest(dotted_config)


def runnable_options(job_options: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Return the `[prime_rl]` options for a stage with this many steps.

    prime-rl accepts a few combinations and then crashes on them. Each is replaced by an equivalent that works.
    """
    options = dict(job_options)
    # A job turns LoRA off with lora = "None". prime-rl trains every weight when the key is absent.
    options.pop("trainer.model.lora", None)
    if options.get("trainer.optim.momentum") == 0:
        options["trainer.optim.nesterov"] = False
    # A cosine schedule that warms up on every step never decays, so it is a linear warm-up.
    if options[_SCHEDULE] == "cosine" and options[_WARMUP_STEPS] == steps:
        options[_SCHEDULE] = "linear"
        options[_DECAY_STEPS] = 0
    # A decay begins at the full rate, so a decay of one step changes nothing.
    if options.get(_DECAY_STEPS) == 1:
        options[_DECAY_STEPS] = 0
    # A linear schedule with no warm-up and no decay is constant.
    if options[_SCHEDULE] == "linear" and options[_WARMUP_STEPS] == options[_DECAY_STEPS] == 0:
        options = {key: value for key, value in options.items() if not key.startswith("trainer.scheduler.")}
        options[_SCHEDULE] = "constant"
    return options


def nest(dotted_config: dict[str, Any]) -> dict[str, Any]:
    """Turn {"a.b": 1} into {"a": {"b": 1}}."""
    config: dict[str, Any] = {}
    for dotted_key, value in dotted_config.items():
        *table_names, key = dotted_key.split(".")
        table = config
        for name in table_names:
            table = table.setdefault(name, {})
        table[key] = value
    return config
