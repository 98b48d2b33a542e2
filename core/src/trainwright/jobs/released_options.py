"""The options of Trainwright 0.1, which a trainer can select by name in `InnerTrainer.honours`.

This table is frozen. It keeps such trainers working, and the keys of stored jobs depend on its defaults. A trainer
that needs another option declares it in `InnerTrainer.job_options`. The paths are those of prime-rl v0.8.0.
"""

from collections.abc import Iterator

from trainwright.jobs.options import Option
from trainwright.jobs.settings import JobSettings
from trainwright.tasks.task import Limits

LORA = "trainer.model.lora"


def released_options(limits: Limits) -> dict[str, Option]:
    """Return the table, with the bounds that a task's limits put on it."""
    warming, adam, rate = ("linear", "cosine"), ("adamw", "muon"), limits.max_learning_rate
    return {
        "trainer.optim.type": Option("adamw", ("adamw", "sgd", "muon", "sign_sgd")),
        "trainer.optim.lr": Option(high=rate, same_as="learning_rate"),
        "trainer.optim.weight_decay": Option(0.01),
        "trainer.optim.max_norm": Option(1.0, low=0.001, high=1000),
        "trainer.optim.betas1": Option(0.9, high=0.9999, only_with=adam),
        "trainer.optim.betas2": Option(0.999, high=0.9999, only_with=adam),
        "trainer.optim.mu": Option(0.95, high=0.9999, only_with=("muon",)),
        "trainer.optim.momentum": Option(0.9, high=0.9999, only_with=("sgd",)),
        "trainer.optim.nesterov": Option(True, (True, False), only_with=("sgd",)),
        "trainer.scheduler.type": Option("constant", ("constant", *warming)),
        "trainer.scheduler.warmup_steps": Option(0, high=100_000, whole=True, only_with=warming),
        "trainer.scheduler.decay_steps": Option(0, high=100_000, whole=True, only_with=("linear",)),
        "trainer.scheduler.min_lr": Option(0.0, high=rate, only_with=warming),
        "trainer.loss.type": Option("default", ("default", "ipo")),
        "trainer.loss.adv_tau": Option(1.0, low=0.001, high=10),
        "trainer.loss.kl_tau": Option(0.001),
        "trainer.loss.dppo_mask_low": Option(0.2, low=0.001, only_with=("default",)),
        "trainer.loss.dppo_mask_high": Option(0.2, low=0.001, only_with=("default",)),
        "trainer.loss.ipo_threshold": Option(0.1, low=0.001, only_with=("ipo",)),
        LORA: Option(choices=("None",), hint="this string trains every weight, which wants a learning rate near 1e-6"),
        f"{LORA}.rank": Option(min(8, limits.max_lora_rank), low=1, high=limits.max_lora_rank, whole=True),
        f"{LORA}.alpha": Option(32.0, low=1, high=1024),
        "orchestrator.algo.type": Option("grpo", ("grpo", "max_rl"), hint="max_rl needs rewards of 0 or more"),
        "orchestrator.train.sampling.temperature": Option(high=limits.max_temperature, same_as="temperature"),
        "orchestrator.train.sampling.max_completion_tokens": Option(
            low=1, high=limits.max_tokens, whole=True, same_as="max_tokens"
        ),
    }


def schedule_problems(settings: JobSettings) -> Iterator[tuple[str, str]]:
    """Yield the key and an explanation of each learning-rate schedule option that does not fit the job."""
    warmup, decay, min_lr = (f"trainer.scheduler.{name}" for name in ("warmup_steps", "decay_steps", "min_lr"))
    warmup_steps, decay_steps = settings.prime_rl.get(warmup, 0), settings.prime_rl.get(decay, 0)
    if warmup_steps > settings.steps:
        yield f"prime_rl.{warmup}", f"a warm-up of {warmup_steps} is longer than the run's {settings.steps} steps"
    elif warmup_steps + decay_steps > settings.steps:
        yield f"prime_rl.{decay}", f"warm-up and decay together are longer than the run's {settings.steps} steps"
    if settings.prime_rl.get(min_lr, 0) > settings.learning_rate:
        yield f"prime_rl.{min_lr}", f"is above learning_rate = {settings.learning_rate:g}"
