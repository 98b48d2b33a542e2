"""Times one GRPO step on an NVIDIA GPU, for models with the shapes of SmolLM2-135M and Qwen3-0.6B.

Usage: python tests/benchmarks/gpu_step.py

The weights are random, and every rollout runs to its full length. The benchmark compares the fused decoder in bfloat16
with the same decoder in float32, and with transformers' own layers.
"""

import random
import time
from tempfile import TemporaryDirectory

import torch
import transformers

import trainwright as tw
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import Sample, grpo_step
from trainwright_torch.learner import Learner
from trainwright_torch.sampler import CompletionRequest, Sampler

MODEL_CONFIGS = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
# Each case is (dtype, use the fused decoder, rollouts). The last case turns the decoder off for good, so it stays last.
CASES = (("auto", True, 32), ("auto", True, 256), ("float32", True, 256), ("auto", False, 256))
GROUP_SIZE = 8
SYSTEM_PROMPT_TOKENS = 128
ITEM_TOKENS = 16
REPLY_TOKENS = 32


def load_random_learners(model_config):
    """Return a learner with random weights and a new adapter for each dtype setting."""
    with TemporaryDirectory() as folder, torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**model_config, tie_word_embeddings=True)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
        model = tw.Model(name=folder, dialect="compact")
        learners = {dtype: Learner(model, Runtime(dtype=dtype)) for dtype in ("auto", "float32")}
    for learner in learners.values():
        learner.add_adapter(rank=8, alpha=32, seed=0)
    return learners


def time_one_step(learner, optimizer, rollouts):
    """Sample the rollouts and train on them. Returns the seconds taken and the step's `logprob_gap`."""
    rng = random.Random(0)
    started = time.perf_counter()
    prompts = [
        [*range(SYSTEM_PROMPT_TOKENS), *rng.sample(range(9999), ITEM_TOKENS)] for _ in range(rollouts // GROUP_SIZE)
    ]
    requests = [
        CompletionRequest(
            prompts[index // GROUP_SIZE],
            REPLY_TOKENS,
            temperature=1.0,
            stop_tokens=frozenset(),
            rng=random.Random(index),
        )
        for index in range(rollouts)
    ]
    Sampler(learner).sample(requests)

    prompt_length = SYSTEM_PROMPT_TOKENS + ITEM_TOKENS
    sampled_positions = list(range(prompt_length, prompt_length + REPLY_TOKENS))
    samples = []
    for request in requests:
        advantage = rng.random() - 0.5
        samples.append(Sample(advantage, (*request.prompt, *request.tokens), sampled_positions, request.logprobs))
    metrics = grpo_step(learner, optimizer, samples, temperature=1.0, max_grad_norm=1.0)
    torch.cuda.synchronize()
    return time.perf_counter() - started, metrics["logprob_gap"]


def time_median_step(learner, rollouts):
    """Return the median of three timed steps, after one untimed step that warms the GPU up."""
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), lr=1e-5)
    time_one_step(learner, optimizer, rollouts)
    _, median, _ = sorted(time_one_step(learner, optimizer, rollouts) for _ in range(3))
    return median


def main():
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    for name, model_config in MODEL_CONFIGS.items():
        learners = load_random_learners(model_config)
        for dtype, fused, rollouts in CASES:
            learner = learners[dtype]
            if not fused:
                learner.fused_decoder = None
            seconds, gap = time_median_step(learner, rollouts)
            layers = "fused decoder" if fused else "transformers"
            print(f"{name}, {learner.dtype}, {layers}, {rollouts} rollouts: {seconds:.2f} s; gap {gap:.3f}", flush=True)


if __name__ == "__main__":
    main()
