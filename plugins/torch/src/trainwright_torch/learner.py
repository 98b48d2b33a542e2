"""A Hugging Face model with an optional LoRA adapter, run on prefix trees."""

import ctypes
import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from trainwright import InfrastructureFault, Model, Transcript, download_model
from trainwright_torch.attention import ATTENTION, Memory, Span
from trainwright_torch.config import Runtime
from trainwright_torch.stack import Stack, fits
from trainwright_torch.tree import Tree

_CHECK_SEQUENCES = ([5, 6, 7, 8, 9], [5, 6, 10, 11])


def pick_device(wanted: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return torch.device(next(name for name, present in available.items() if present))
    if not available[wanted]:
        raise InfrastructureFault(f'device = "{wanted}", but torch {torch.__version__} finds no such device here')
    return torch.device(wanted)


def check_device(wanted: str) -> str:
    """Multiply on the device. On a machine with NVIDIA's driver, `auto` must not quietly mean the CPU."""
    has_driver = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    device = pick_device("cuda" if wanted == "auto" and has_driver else wanted)
    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).mean().item() != 64:
        raise InfrastructureFault(f"the {device.type} device multiplies wrongly")
    return f"torch {torch.__version__} works on {device.type}"


class Learner:
    def __init__(self, model: Model, runtime: Runtime) -> None:
        transformers.logging.disable_progress_bar()
        self.source, self.device = model, pick_device(runtime.device)
        on_gpu = self.device.type == "cuda"
        automatic = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        self.dtype: torch.dtype = getattr(torch, automatic if runtime.dtype == "auto" else runtime.dtype)
        self.nodes_a_pass = 4096 if on_gpu else 1024
        """In training, where every layer's activations are kept."""
        self.nodes_a_prefill, self.rollouts_at_once = (4096, 256) if on_gpu else (256, 32)
        folder = download_model(model)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        network: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)
        self.network = network.to(self.device).eval().requires_grad_(False)
        self.adapter: Any = None
        self._stack = Stack(self.network) if fits(self.network) else None
        self.stack = self._stack
        """None while the model or its adapter is one that only transformers and PEFT can run."""
        self._use_trees()

    def _use_trees(self) -> None:
        """Switch to tree attention, and refuse an architecture that then computes something else."""
        with torch.no_grad():
            expected = self.network(torch.tensor(_CHECK_SEQUENCES[1:], device=self.device)).logits[0].float()
            self.network.set_attn_implementation(ATTENTION)
            tree = Tree()
            path = [tree.add(sequence) for sequence in _CHECK_SEQUENCES][1]
            found = self.logits(self.hidden(tree, 0, len(tree))[path])
        tolerance = 0.001 if self.dtype == torch.float32 else 0.1
        if not (found - expected).norm() <= tolerance * expected.norm():
            raise InfrastructureFault(
                f"{self.source.name} is not supported: the torch plugin needs full attention in every layer "
                "and unscaled logits, as in Llama, SmolLM2 and Qwen3"
            )

    def transcript(self) -> Transcript:
        return Transcript(self.tokenizer, self.network.generation_config.eos_token_id)

    def add_adapter(self, rank: int, alpha: float, seed: int) -> None:
        torch.manual_seed(seed)
        scale: Any = alpha  # PEFT annotates it as int, but only divides it by the rank.
        config = peft.LoraConfig(r=rank, lora_alpha=scale, target_modules="all-linear", task_type="CAUSAL_LM")
        self._adopt(peft.get_peft_model(self.network, config).eval())

    def load_adapter(self, folder: Path, *, trainable: bool) -> None:
        # PEFT would look a missing folder up on the hub.
        if not (folder / "adapter_model.safetensors").is_file():
            raise InfrastructureFault(f"there is no adapter in {folder}")
        self._adopt(peft.PeftModel.from_pretrained(self.network, folder, is_trainable=trainable).eval())

    def drop_adapter(self) -> None:
        if self.adapter:
            self.adapter.unload()
            self._adopt(None)

    def _adopt(self, adapter: Any) -> None:
        self.adapter = adapter
        self.stack = self._stack if self._stack and self._stack.follow(adapter) else None

    def save_adapter(self, folder: Path) -> None:
        config = self.adapter.peft_config["default"]
        config.base_model_name_or_path = self.source.name
        config.revision = None if Path(self.source.name).is_absolute() else self.source.revision
        self.adapter.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is an empty form.

    def parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]

    def hidden(
        self,
        tree: Tree,
        start: int,
        stop: int,
        memory: Memory | None = None,
        known: Callable[[int], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The last layer's output at these nodes. Earlier nodes are read from `memory`."""
        tokens, depths = torch.tensor([tree.tokens[start:stop], tree.depths[start:stop]], device=self.device)
        like, deepest = self.network.get_input_embeddings().weight, max(tree.depths[start:stop])
        span = Span.of(tree.visible(start, stop), like, start=start, deepest=deepest, memory=memory, known=known)
        if self.stack:
            return self.stack.hidden(tokens, depths, span)
        output = self.network.base_model(
            input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree_span=span
        )
        states: torch.Tensor = output.last_hidden_state[0]
        return states

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = (self.stack.head if self.stack else self.network.get_output_embeddings())(hidden)
        return logits.float()

    def return_freed_memory(self) -> None:
        """glibc keeps freed blocks, which a pass over another number of nodes cannot always use."""
        if self.device.type == "cpu" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    def hardware(self) -> str:
        """Whatever can change the rounding, and with it a greedy reply."""
        if self.device.type == "cuda":
            processor = torch.cuda.get_device_name()
        elif self.device.type == "mps":
            processor = "Apple GPU"
        else:
            processor = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
        precision = str(self.dtype).removeprefix("torch.")
        return f"{processor}, {precision}, torch {torch.__version__}, transformers {transformers.__version__}"
