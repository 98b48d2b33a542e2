"""The `[prime_rl]` options that the torch trainer applies.

They have the same paths and defaults as the prime-rl trainer's options, so that a job means the same to both.
"""

from trainwright import Limits, Option

_LORA_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def job_options(limits: Limits) -> dict[str, Option]:
    """Return the options by dotted path, with the bounds that a task's limits put on them."""
    optimizer = {
        "type": Option("adamw", ("adamw", "sgd")),
        "lr": Option(high=limits.max_learning_rate, same_as="learning_rate"),
        "weight_decay": Option(0.01),
        "max_norm": Option(1.0, low=0.001, high=1000),
        "betas1": Option(0.9, high=0.9999, only_with=("adamw", "muon")),
        "betas2": Option(0.999, high=0.9999, only_with=("adamw", "muon")),
        "momentum": Option(0.9, high=0.9999, only_with=("sgd",)),
        "nesterov": Option(True, (True, False), only_with=("sgd",)),
    }
    scheduler = {
        "type": Option("constant", ("constant", "linear", "cosine")),
        "warmup_steps": Option(0, high=100_000, whole=True, only_with=("linear", "cosine")),
        "decay_steps": Option(0, high=100_000, whole=True, only_with=("linear",)),
        "min_lr": Option(0.0, high=limits.max_learning_rate, only_with=("linear", "cosine")),
    }
    lora = {
        "rank": Option(min(8, limits.max_lora_rank), low=1, high=limits.max_lora_rank, whole=True),
        "alpha": Option(32.0, low=1, high=1024),
        "target_modules": Option(choices=_LORA_MODULES, several=True, hint="by default, every linear layer"),
    }
    sampling = {
        "temperature": Option(high=limits.max_temperature, same_as="temperature"),
        "max_completion_tokens": Option(low=1, high=limits.max_tokens, whole=True, same_as="max_tokens"),
    }
    tables = {
        "trainer.optim": optimizer,
        "trainer.scheduler": scheduler,
        "trainer.model.lora": lora,
        "orchestrator.algo": {"type": Option("grpo", ("grpo",))},
        "orchestrator.train.sampling": sampling,
    }
    return {f"{table}.{key}": option for table, options in tables.items() for key, option in options.items()}
