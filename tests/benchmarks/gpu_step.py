"""One GRPO step on an NVIDIA GPU, for models of two real shapes with random weights, which never stop early.

It times the plugin's own layers in bfloat16 against transformers' layers and against float32.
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
from trainwright_torch.sampler import Request, Sampler

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES = {
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9, 3, 64)),
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128)),
}
SHARED, OWN, SAMPLED = 128, 16, 32


def step(learner, optimizer, rollouts):
    rng, began = random.Random(0), time.perf_counter()
    prompts = [[*range(SHARED), *rng.sample(range(9999), OWN)] for _ in range(rollouts // 8)]
    requests = [Request(prompts[n // 8], SAMPLED, 1.0, frozenset(), random.Random(n)) for n in range(rollouts)]
    Sampler(learner).sample(requests)
    own = list(range(SHARED + OWN, SHARED + OWN + SAMPLED))
    samples = [Sample(rng.random() - 0.5, (*r.prompt, *r.tokens), own, r.logprobs) for r in requests]
    gap = grpo_step(learner, optimizer, samples, 1.0, 1.0)["logprob_gap"]
    torch.cuda.synchronize()
    return time.perf_counter() - began, gap


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    for name, (kind, shape) in SHAPES.items():
        with TemporaryDirectory() as folder, torch.device("cuda"):
            config = transformers.AutoConfig.for_model(
                kind, tie_word_embeddings=True, **dict(zip(KEYS, shape, strict=True))
            )
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
            learners = {
                d: Learner(tw.Model(name=folder, dialect="compact"), Runtime(dtype=d)) for d in ("auto", "float32")
            }
        for learner in learners.values():
            learner.add_adapter(8, 32, 0)
        for dtype, own_layers, rollouts in (
            ("auto", True, 32),
            ("auto", True, 256),
            ("float32", True, 256),
            ("auto", False, 256),
        ):
            learner = learners[dtype]
            learner.stack = learner.stack if own_layers else None
            optimizer = torch.optim.AdamW(learner.parameters(), lr=1e-5)
            seconds, gap = sorted([step(learner, optimizer, rollouts) for _ in range(4)][1:])[1]
            layers = "own layers" if own_layers else "transformers"
            print(f"{name}, {learner.dtype}, {layers}, {rollouts} rollouts: {seconds:.2f} s; gap {gap:.3f}", flush=True)
