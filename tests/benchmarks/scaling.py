"""Times one GRPO step as the rollouts get more numerous and longer, beside the arithmetic that each step requires.

Usage: python tests/benchmarks/scaling.py [ROLLOUTSxTOKENS ...] [--model NAME]

Every rollout runs to its full length, in groups of 8 that share a prompt of 100 tokens. Each size has its own process.
"""

import argparse
import random
import resource
import subprocess
import sys
import time

SIZES = ("32x100", "320x100", "32x1000")
PROMPT_TOKENS = 100


def measure(model, rollouts, length):
    import torch

    import trainwright as tw
    from trainwright_torch import Runtime
    from trainwright_torch.completion import CompletionRequest
    from trainwright_torch.grpo import grpo_step
    from trainwright_torch.learner import Learner
    from trainwright_torch.sampler import Sampler
    from trainwright_torch.samples import Sample

    learner = Learner(tw.Model(name=model, dialect="compact"), Runtime())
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
    attention = keys * config.num_attention_heads * config.head_dim * config.num_hidden_layers
    flops = tokens * (3 * 2 * learner.network.num_parameters() + 4 * 4 * attention)
    peak_gb = (torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) / 1e9
    print(
        f"{rollouts} x {length}, {learner.dtype}: {seconds:.1f} s for {flops / 1e12:.1f} TFLOP, peak {peak_gb:.2f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=SIZES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if len(arguments.sizes) == 1:
        measure(arguments.model, *map(int, arguments.sizes[0].split("x")))
    else:
        for size in arguments.sizes:
            subprocess.run([sys.executable, __file__, size, "--model", arguments.model], check=True)
