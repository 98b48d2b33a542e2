"""The model that is sampled and trained: a frozen Hugging Face model with an optional LoRA adapter."""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from trainwright import InfrastructureFault, JobFault, Model, Transcript
from trainwright_models import load_network, load_tokenizer
from trainwright_torch.attention import TREE_ATTENTION, FrozenOutputLookup, TreeBatch, additive_mask
from trainwright_torch.config import Runtime
from trainwright_torch.devices import cpu_has_bfloat16, pick_device, pick_dtype, processor_name
from trainwright_torch.fused_decoder import FusedDecoder, can_fuse
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.padded_batches import ignores_left_padding
from trainwright_torch.prefix_tree import PrefixTree

# These two token sequences share a prefix. In a tree, the second gets the right logits only if the model respects both
# the attention mask and the position ids.
_CHECK_SIBLING = [5, 6, 7, 8, 9]
_CHECK_SEQUENCE = [5, 6, 10, 11]
_NARROWEST_FOR_MIXED_PRECISION = 256
"""A narrower model has too little arithmetic to repay the conversions."""
_SETTINGS_THAT_A_TREE_IGNORES = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
)
_UNADAPTABLE_IN_MAMBA = r".*(mixer|mamba)\.(out_proj|dt_proj)"
"""Mamba's kernels read these layers' weights directly, so they would bypass an adapter."""


class Learner:
    """Loads a causal language model, manages its LoRA adapter, and runs it on prefix trees where that is exact.

    Raises InfrastructureFault if the device is missing, and ConfigError if the model cannot be loaded whole.
    """

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self.source = model
        """The base model's name, revision and tool-call format."""
        self.device = pick_device(runtime.device)
        self.dtype = pick_dtype(runtime.dtype, self.device)

        on_cuda = self.device.type == "cuda"
        self.max_training_nodes = 4096 if on_cuda else 1024
        """The most tree nodes in one training pass, which keeps the activations of every layer."""
        self.max_prefill_nodes = 4096 if on_cuda else 256
        """The most tree nodes in one sampling pass."""
        self.eval_concurrency = 256 if on_cuda else 32
        """The number of evaluation items that are answered at once."""

        self.tokenizer: Any = load_tokenizer(model)
        self.network = load_network(model, self.dtype).network.to(self.device).eval().requires_grad_(False)
        """The transformers model. PEFT inserts the adapter's layers into it."""
        self.adapter: Any = None
        """The PEFT model that wraps `network`, or None if there is no adapter."""
        self.max_positions = _max_positions(self.network.config.get_text_config())
        """The most tokens that the model can be run on."""

        is_wide = getattr(self.network.config, "hidden_size", 0) >= _NARROWEST_FOR_MIXED_PRECISION
        self.mixes_precision = runtime.dtype == "auto" and is_wide and cpu_has_bfloat16()
        """Whether supervised steps on a CPU multiply in bfloat16. The adapter and its optimizer stay in float32."""

        tolerance = 0.001 if self.dtype == torch.float32 else 0.1
        can_try_tree = _may_run_on_a_prefix_tree(self.network)
        self._available_decoder = FusedDecoder(self.network) if can_try_tree and can_fuse(self.network) else None
        self.fused_decoder = self._available_decoder
        """The decoder in use. It is None while the model or its adapter must run through transformers and PEFT."""
        self.uses_prefix_tree = can_try_tree and self._try_tree_attention(tolerance)
        """Whether the model takes the fast path. If not, it runs through `padded_batches`."""
        self.can_pad_prompts = not self.uses_prefix_tree and ignores_left_padding(self.network, tolerance)
        """Whether prompts of different lengths may share a batch on the general path."""

    @torch.no_grad()
    def _try_tree_attention(self, tolerance: float) -> bool:
        """Switch to tree attention, and switch back if the logits then differ from the model's ordinary logits."""
        expected = self.network(torch.tensor([_CHECK_SEQUENCE], device=self.device)).logits[0].float()
        ordinary_attention = self.network.config._attn_implementation
        tree = PrefixTree()
        tree.add(_CHECK_SIBLING)
        path = tree.add(_CHECK_SEQUENCE)
        # An architecture that does not fit can fail in any way, for example by not passing the tree on to its layers.
        with contextlib.suppress(Exception):
            self.network.set_attn_implementation(TREE_ATTENTION)
            actual = self.logits(self.hidden_states(tree, 0, len(tree), KVCache())[path])
            if (actual - expected).norm() <= tolerance * expected.norm():
                return True
        self.network.set_attn_implementation(ordinary_attention)
        self.fused_decoder = self._available_decoder = None
        return False

    def new_transcript(self) -> Transcript:
        """Return an empty transcript that uses this model's tokenizer and stop tokens."""
        return Transcript(self.tokenizer, self.network.generation_config.eos_token_id)

    def add_adapter(self, rank: int, alpha: float, seed: int, modules: Sequence[str] | None = None) -> None:
        """Add a new, trainable LoRA adapter to the named linear layers, or to all. This seeds torch's generator.

        Raises JobFault if the model has no layer with one of the names.
        """
        layers = dict(self.network.named_modules())
        present = {name.rpartition(".")[2] for name in layers}
        if missing := sorted(set(modules or ()) - present):
            raise JobFault(f"{self.source.name} has no layer named {missing[0]}: remove it from target_modules")
        torch.manual_seed(seed)
        lora_alpha: Any = alpha  # PEFT annotates alpha as an int, but only divides it by the rank.
        targets = list(modules) if modules else "all-linear"
        config = peft.LoraConfig(r=rank, lora_alpha=lora_alpha, target_modules=targets, task_type="CAUSAL_LM")
        config.fan_in_fan_out = any(isinstance(layer, transformers.Conv1D) for layer in layers.values())  # As in GPT-2.
        if any(re.fullmatch(_UNADAPTABLE_IN_MAMBA, name) for name in layers):
            config.exclude_modules = _UNADAPTABLE_IN_MAMBA
        self._set_adapter(peft.get_peft_model(self.network, config).eval())

    def load_adapter(self, folder: Path, *, trainable: bool) -> None:
        """Load a saved PEFT adapter. Raises InfrastructureFault if the folder does not hold one."""
        # Without this check, PEFT would look a missing folder up on the Hugging Face Hub.
        if not (folder / "adapter_model.safetensors").is_file():
            raise InfrastructureFault(
                f"there is no adapter in {folder}: adapter_model.safetensors is missing. "
                "Check the path, or train the adapter again"
            )
        self._set_adapter(peft.PeftModel.from_pretrained(self.network, folder, is_trainable=trainable).eval())

    def drop_adapter(self) -> None:
        """Remove the adapter, if there is one, which leaves the unchanged base model."""
        if self.adapter is not None:
            self.adapter.unload()
            self._set_adapter(None)

    def _set_adapter(self, adapter: Any) -> None:
        self.adapter = adapter
        if self._available_decoder is not None and self._available_decoder.use_adapter(adapter):
            self.fused_decoder = self._available_decoder
        else:
            self.fused_decoder = None

    def save_adapter(self, folder: Path) -> None:
        """Save the adapter in PEFT's format. Its config names the base model, not the folder it was downloaded to."""
        config = self.adapter.peft_config["default"]
        config.base_model_name_or_path = self.source.name
        is_local_folder = Path(self.source.name).is_absolute()
        config.revision = None if is_local_folder else self.source.revision
        config.target_modules = sorted(config.target_modules)  # PEFT holds a set, whose order would change the hash.
        self.adapter.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is only an empty template.

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]

    def hidden_states(
        self,
        tree: PrefixTree,
        start: int,
        stop: int,
        cache: KVCache | None = None,
        frozen_outputs: FrozenOutputLookup | None = None,
    ) -> torch.Tensor:
        """Run the nodes in `range(start, stop)` through the model, and return their final hidden states.

        The keys and values of earlier nodes are read from `cache`, so `start` must be 0 if there is no cache.
        `frozen_outputs` supplies the frozen linear layers' outputs for these nodes, if sampling saved them.
        """
        depths = tree.depths[start:stop]
        tokens, positions = torch.tensor([tree.tokens[start:stop], depths], device=self.device)
        embeddings = self.network.get_input_embeddings().weight
        mask, key_nodes = additive_mask(tree.ancestor_mask(start, stop), embeddings.dtype, embeddings.device)
        batch = TreeBatch(
            start=start,
            mask=mask,
            key_nodes=key_nodes,
            cache=cache,
            frozen_outputs=frozen_outputs,
        )
        if self.fused_decoder is not None:
            return self.fused_decoder.hidden_states(tokens, positions, batch)
        output = self.network.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree_batch=batch
        )
        states: torch.Tensor = output.last_hidden_state[0]
        return states

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Return the next-token logits for final hidden states, in float32."""
        lm_head = self.network.get_output_embeddings() if self.fused_decoder is None else self.fused_decoder.lm_head
        logits: torch.Tensor = lm_head(hidden_states)
        return logits.float()

    def describe_hardware(self) -> str:
        """Name everything that can change floating-point rounding, and so can change a greedy reply."""
        precision = str(self.dtype).removeprefix("torch.")
        libraries = f"torch {torch.__version__}, transformers {transformers.__version__}"
        return f"{processor_name(self.device)}, {precision}, {libraries}"


def _may_run_on_a_prefix_tree(network: Any) -> bool:
    """Rule out what a short comparison of logits can miss, such as a window that only long prompts reach."""
    config = network.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        attends_to_everything = set(layer_types) == {"full_attention"}
    else:
        attends_to_everything = not getattr(config, "sliding_window", None)
    has_other_settings = any(getattr(config, name, None) for name in _SETTINGS_THAT_A_TREE_IGNORES)
    return attends_to_everything and not has_other_settings and network.is_backend_compatible()


def _max_positions(config: Any) -> int:
    """Return the size of a model's table of positions, or no limit for a model that computes them, as RoPE does."""
    if getattr(config, "rope_parameters", None):
        return sys.maxsize
    return int(getattr(config, "max_position_embeddings", None) or sys.maxsize)
