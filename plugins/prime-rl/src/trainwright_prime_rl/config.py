"""The settings of the `prime-rl` trainer and the `vllm` evaluator."""

from pydantic import Field

from trainwright import Table


class Startup(Table):
    """The start-up setting that the trainer and the evaluator share."""

    start_seconds: float = Field(default=1200, gt=0)
    """How long prime-rl or vLLM may take to start. A slower start is an infrastructure fault."""


class VllmConfig(Startup):
    """The `[evaluator]` table of the `vllm` evaluator."""

    concurrency: int = Field(default=64, ge=1, le=1000)
    """How many items are evaluated at the same time."""
    gpu_memory_utilization: float = Field(default=0.8, gt=0, le=1)
    """The fraction of the GPU's memory that vLLM may use."""
    batch_invariant: bool = True
    """Whether to use batch-invariant kernels, so that a reply does not depend on the other requests in its batch."""
