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
from trainwright_models import load_config, load_network, load_tokenizer
from trainwright_torch.attention import TREE_ATTENTION, Attention
from trainwright_torch.config import Runtime
from trainwright_torch.cpu import limit_threads, reuse_freed_memory
from trainwright_torch.cuda_graphs import GraphRecorder, can_record
from trainwright_torch.devices import avoid_cudnn_attention, pick_device, pick_dtype, processor_name
from trainwright_torch.fused_decoder import FusedDecoder, SaveHiddenStates, can_fuse
from trainwright_torch.fused_linear import FusedLora
from trainwright_torch.graphed_training import GraphedPasses
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.memory import PassSizes
from trainwright_torch.padded_batches import ignores_left_padding
from trainwright_torch.pass_attention import PassAttention
from trainwright_torch.prefix_tree import PrefixTree

# These two token sequences share a prefix. In a tree, the second gets the right logits only if the model respects both
# the attention mask and the position ids.
_CHECK_SIBLING = [5, 6, 7, 8, 9]
_CHECK_SEQUENCE = [5, 6, 10, 11]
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
        limit_threads()
        reuse_freed_memory()
        avoid_cudnn_attention()
        self.saved_config = load_config(model)
        """The model's config before loading changes its `dtype`."""
        self.dtype = pick_dtype(runtime.dtype, self.device, self.saved_config)
        self.tokenizer: Any = load_tokenizer(model)
        self.network = load_network(model, self.dtype).network.to(self.device).eval().requires_grad_(False)
        """The transformers model. PEFT inserts the adapter's layers into it."""
        self.adapter: Any = None
        """The PEFT model that wraps `network`, or None if there is no adapter."""
        self.max_positions = _max_positions(self.network.config.get_text_config())
        """The most tokens that the model can be run on."""

        self.sizes = PassSizes.for_network(self.network)

        tolerance = 0.001 if self.dtype == torch.float32 else 0.1
        can_try_tree = _may_run_on_a_prefix_tree(self.network)
        self._available_decoder = FusedDecoder(self.network) if can_try_tree and can_fuse(self.network) else None
        self.fused_decoder = self._available_decoder
        """The decoder in use. It is None while the model or its adapter must run through transformers and PEFT."""
        self.uses_prefix_tree = can_try_tree and self._try_tree_attention(tolerance)
        """Whether the model takes the fast path. If not, it runs through `padded_batches`."""
        if not self.uses_prefix_tree:
            self.fused_decoder = self._available_decoder = None
        self.can_pad_prompts = not self.uses_prefix_tree and ignores_left_padding(self.network, tolerance)
        """Whether prompts of different lengths may share a batch on the general path."""
        self.graph_recorder = GraphRecorder() if self.fused_decoder and can_record(self.network) else None
        """What records the fused decoder's work as CUDA graphs, where that is possible."""
        self.graphed_passes: GraphedPasses | None = None
        self._trainable_parameters: list[torch.nn.Parameter] = []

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
            nodes, cache = range(len(tree)), self.new_cache()
            cache.reserve(len(tree))
            actual = self.logits(self.hidden_states(tree, nodes, PassAttention(tree, nodes, cache, self.device))[path])
            if (actual - expected).norm() <= tolerance * expected.norm():
                return True
        self.network.set_attn_implementation(ordinary_attention)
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
        self._trainable_parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.graphed_passes = None
        if self._trainable_parameters and self.fused_decoder and self.graph_recorder:
            self.graphed_passes = GraphedPasses(self.fused_decoder, self.graph_recorder, self.sizes)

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
        return list(self._trainable_parameters)

    def new_cache(self) -> KVCache:
        return KVCache(self.network.config.get_text_config().num_hidden_layers)

    def fuse_loras(self, dtype: torch.dtype | None = None) -> list[FusedLora]:
        """Return the adapter's matrices for `hidden_states`. They can be reused until the adapter changes."""
        return self.fused_decoder.fuse_loras(dtype or self.dtype) if self.fused_decoder else []

    def hidden_states(
        self,
        tree: PrefixTree,
        nodes: Sequence[int],
        attention: Attention,
        loras: Sequence[FusedLora] = (),
        save: SaveHiddenStates | None = None,
    ) -> torch.Tensor:
        """Run the nodes through the model, and return their final hidden states. `save` needs the fused decoder."""
        rows = [[tree.tokens[node] for node in nodes], [tree.depths[node] for node in nodes]]
        tokens, positions = torch.tensor(rows, device=self.device)
        if self.fused_decoder is not None:
            return self.fused_decoder.hidden_states(tokens, positions, attention, loras, save)
        output = self.network.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree_attention=attention
        )
        states: torch.Tensor = output.last_hidden_state[0]
        return states

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Return the next-token logits for final hidden states. For their gradient, use `hidden_state_gradient`."""
        if self.fused_decoder is not None:
            return self.fused_decoder.lm_head.multiply(hidden_states)
        logits: torch.Tensor = self.network.get_output_embeddings()(hidden_states)
        return logits

    def hidden_state_gradient(self, logit_gradient: torch.Tensor) -> torch.Tensor:
        """Carry a gradient back through `logits`, whose weights are frozen."""
        if self.fused_decoder is not None:
            return self.fused_decoder.lm_head.input_gradient(logit_gradient)
        weight: torch.Tensor = self.network.get_output_embeddings().weight
        return logit_gradient @ weight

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
