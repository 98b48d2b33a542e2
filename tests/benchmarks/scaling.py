"""Times one GRPO step as the rollouts get more numerous and longer, beside the arithmetic that each step requires.

Usage: python tests/benchmarks/scaling.py [ROLLOUTSxTOKENS ...]

Every rollout runs to its full length, in groups of 8 that share a prompt of 100 tokens. Each size has its own process.
"""

import random
import resource
import subprocess
import sys
import time

SIZES = ("32x100", "320x100", "32x1000")
PROMPT_TOKENS = 100


def measure(rollouts, length):
    import torch

    import trainwright as tw
    from trainwright_torch import Runtime
    from trainwright_torch.completion import CompletionRequest
    from trainwright_torch.grpo import grpo_step
    from trainwright_torch.learner import Learner
    from trainwright_torch.sampler import Sampler
    from trainwright_torch.samples import Sample

    learner = Learner(tw.Model(name="HuggingFaceTB/SmolLM2-135M-Instruct", dialect="compact"), Runtime())
    learner.add_adapter(rank=8, alpha=32, seed=0)
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), lr=1e-5)
    prompts = [random.Random(index // 8).sample(range(20, 9999), PROMPT_TOKENS) for index in range(rollouts)]
    requests = [
        CompletionRequest(prompt, length, 1.0, frozenset(), random.Random(n)) for n, prompt in enumerate(prompts)
    ]

    started, sampler = time.perf_counter(), Sampler(learner, for_training=True)
    sampler.sample(requests)
    positions = list(range(PROMPT_TOKENS, PROMPT_TOKENS + length))
    samples = [Sample(n % 2 - 0.5, tuple(r.sequence), positions, r.logprobs) for n, r in enumerate(requests)]
    grpo_step(learner, optimizer, samples, 1.0, 1.0, sampler)
    seconds = time.perf_counter() - started

    config = learner.network.config
    tokens, keys = rollouts * (length + PROMPT_TOKENS / 8), PROMPT_TOKENS + length / 2
    # Sampling, the forward pass and the backward pass each multiply by every weight. Attention's backward costs double.
    flops = tokens * (
        3 * 2 * learner.network.num_parameters() + 4 * 4 * keys * config.hidden_size * config.num_hidden_layers
    )
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{rollouts} x {length}, {learner.dtype}: {seconds:.0f} s for {flops / 1e12:.1f} TFLOP, peak {peak_gb:.2f} GB"
    )


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(*map(int, sys.argv[1].split("x")))
    else:
        for size in sys.argv[1:] or SIZES:
            subprocess.run([sys.executable, __file__, size], check=True)
