"""The `[prime_rl]` options that a job may set, under prime-rl v0.8.0's own paths.

Never add an option that loads code or names a path or a URL. The defaults are ours and not prime-rl's, so that a job
means the same to every trainer.
"""

from trainwright import Limits, Option

_WITH_BETAS = ("adamw", "muon")
_WITH_WARMUP = ("linear", "cosine")
_LORA_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def job_options(limits: Limits) -> dict[str, Option]:
    """Return the options by dotted path, with the bounds that a task's limits put on them."""
    full_training = "this string trains every weight, which wants a learning rate near 1e-6"
    tables = {
        "trainer.optim": {
            "type": Option("adamw", ("adamw", "sgd", "muon", "sign_sgd")),
            "lr": Option(high=limits.max_learning_rate, same_as="learning_rate"),
            "weight_decay": Option(0.01),
            "max_norm": Option(1.0, low=0.001, high=1000),
            "betas1": Option(0.9, high=0.9999, only_with=_WITH_BETAS),
            "betas2": Option(0.999, high=0.9999, only_with=_WITH_BETAS),
            "mu": Option(0.95, high=0.9999, only_with=("muon",)),
            "momentum": Option(0.9, high=0.9999, only_with=("sgd",)),
            "nesterov": Option(True, (True, False), only_with=("sgd",)),
        },
        "trainer.scheduler": {
            "type": Option("constant", ("constant", *_WITH_WARMUP)),
            "warmup_steps": Option(0, high=100_000, whole=True, only_with=_WITH_WARMUP),
            "decay_steps": Option(0, high=100_000, whole=True, only_with=("linear",)),
            "min_lr": Option(0.0, high=limits.max_learning_rate, only_with=_WITH_WARMUP),
        },
        "trainer.loss": {
            "type": Option("default", ("default", "ipo")),
            "adv_tau": Option(1.0, low=0.001, high=10),
            "kl_tau": Option(0.001),
            "dppo_mask_low": Option(0.2, low=0.001, only_with=("default",)),
            "dppo_mask_high": Option(0.2, low=0.001, only_with=("default",)),
            "ipo_threshold": Option(0.1, low=0.001, only_with=("ipo",)),
        },
        "trainer.model": {
            "lora": Option(choices=("None",), hint=full_training),
            "lora.rank": Option(min(8, limits.max_lora_rank), low=1, high=limits.max_lora_rank, whole=True),
            "lora.alpha": Option(32.0, low=1, high=1024),
            "lora.target_modules": Option(choices=_LORA_MODULES, several=True, hint="by default, every linear layer"),
        },
        "orchestrator": {
            "algo.type": Option("grpo", ("grpo", "max_rl"), hint="max_rl needs rewards of 0 or more"),
            "train.sampling.temperature": Option(high=limits.max_temperature, same_as="temperature"),
            "train.sampling.max_completion_tokens": Option(
                low=1, high=limits.max_tokens, whole=True, same_as="max_tokens"
            ),
        },
    }
    return {f"{table}.{key}": option for table, options in tables.items() for key, option in options.items()}
