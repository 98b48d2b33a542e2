"""The four workloads, and the configurations from which each peer's fastest is chosen."""

import shutil
import tomllib
from dataclasses import dataclass, field

import tomlkit

# Trainwright skips a group whose rewards are all equal, and TRL does not. This reward keeps that out of the comparison
# where a model is too weak to earn any other.
TIE_BREAK = """
def digits(task, rollout):
    reply = rollout.messages[-1]["content"]
    return (sum(character.isdigit() for character in reply) + 1) / (len(reply) + 2)

RUBRIC.append(digits)
"""
GENEROUS = {"train_seconds": 7200}


@dataclass(frozen=True)
class Workload:
    name: str
    task: dict
    peers: list[dict]
    """Config tables. Of those with the same `type`, the fastest in a short trial is compared."""
    required: float
    """The lowest acceptable ratio to every peer."""
    job: dict = field(default_factory=dict)
    """The keys that replace those of the family's reference job."""
    trial_steps: int = 0
    """The steps of a trial. With 0, the workload only scores the untrained model."""
    breaks_ties: bool = False

    def files(self, family, task, steps=None):
        """Return the job's files, shortened to `steps` if that is given."""
        files = dict(family.reference(task))
        job = tomllib.loads(files["job.toml"]) | self.job
        if steps:
            job["stage"] = [job["stage"][0] | {"steps": steps}]
        if self.breaks_ties:
            files["environment.py"] += TIE_BREAK
            job.pop("rubric", None)
        return files | {"job.toml": tomlkit.dumps(job)}


def data_set(rows, eval_items, **limits):
    options = {"file": str(rows.train), "prompt": rows.prompt, "answer": rows.answer}
    return {"family": "dataset", "eval_items": eval_items, "options": options, "limits": GENEROUS | limits}


def lora(rank):
    return {"prime_rl": {"trainer": {"model": {"lora": {"rank": rank, "alpha": 32}}}}}


def workloads(gsm8k, banking77, dtypes, *, on_gpu, random_weights):
    """Return the workloads. `dtypes` are the types that are worth trying for the peers on this machine."""
    micro_batches, packed_lengths = ((16, 32), (384, 768)) if on_gpu else ((4, 8, 32), (192, 384, 768))
    batches = ((256, "dynamic"), (256, "static")) if on_gpu else ((32, "dynamic"), (64, "dynamic"), (64, "static"))
    grpo_peers = [{"type": "trl", "dtype": dtype, "micro_batch": size} for dtype in dtypes for size in micro_batches]
    sft_peers = [{"type": "trl", "dtype": dtype, "packed_length": size} for dtype in dtypes for size in packed_lengths]
    scorers = [
        {"type": "transformers", "dtype": dtype, "batch_size": size, "cache": cache}
        for dtype in dtypes
        for size, cache in batches
    ]
    for batching in ({"use_cuda_graph": False}, {"use_cuda_graph": True}) if on_gpu else ():
        for dtype in dtypes:
            grpo_peers.append({"type": "trl", "dtype": dtype, "micro_batch": 32, "continuous_batching": batching})
            scorers.append({"type": "transformers", "dtype": dtype, "batch_size": 256, "continuous_batching": batching})
    if shutil.which("llama-server") and not random_weights:  # The converter knows only Llama.
        scorers += [
            {"type": "llama_cpp", "dtype": dtype, "slots": slots, "flash_attention": flash}
            for dtype, slots, flash in (
                ("float16", 32, "off"),
                ("float16", 32, "on"),
                ("bfloat16", 32, "off"),
            )
        ]

    long_stage = {"method": "grpo", "steps": 3, "batch_size": 32, "group_size": 8, "max_tokens": 128}
    sft_stage = {"method": "sft", "steps": 48, "batch_size": 16, "learning_rate": 1.5e-3}
    return [
        Workload(
            "long",
            data_set(gsm8k, 16, max_tokens=128),
            grpo_peers,
            required=3,
            job=lora(8) | {"stage": [long_stage | {"learning_rate": 1e-4, "temperature": 1.0}]},
            trial_steps=1,
            breaks_ties=True,
        ),
        Workload(
            "short",
            {"family": "calc_chain", "limits": GENEROUS},
            grpo_peers,
            required=1,
            job={"stage": [{"method": "grpo", "steps": 4}]},
            trial_steps=1,
            breaks_ties=random_weights,
        ),
        Workload("sft", data_set(banking77, 128), sft_peers, 1.5, lora(32) | {"stage": [sft_stage]}, trial_steps=8),
        Workload("scoring", data_set(gsm8k, 256, max_tokens=128, context_tokens=512), scorers, required=1),
    ]
