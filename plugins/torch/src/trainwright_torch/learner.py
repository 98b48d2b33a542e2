"""The model that is sampled and trained: a frozen Hugging Face model with an optional LoRA adapter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from trainwright import InfrastructureFault, JobFault, Model, Transcript, download_model
from trainwright_torch.attention import TREE_ATTENTION, FrozenOutputLookup, TreeBatch, additive_mask
from trainwright_torch.config import Runtime
from trainwright_torch.devices import pick_device, pick_dtype, processor_name
from trainwright_torch.fused_decoder import FusedDecoder, can_fuse
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.prefix_tree import PrefixTree

# These two token sequences share a prefix. In a tree, the second gets the right logits only if the model respects both
# the attention mask and the position ids.
_CHECK_SIBLING = [5, 6, 7, 8, 9]
_CHECK_SEQUENCE = [5, 6, 10, 11]


class Learner:
    """Loads a causal language model, manages its LoRA adapter, and runs it on prefix trees.

    Raises InfrastructureFault if the device is missing, or if the architecture gives wrong logits on a prefix tree.
    """

    def __init__(self, model: Model, runtime: Runtime) -> None:
        transformers.logging.disable_progress_bar()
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

        folder = download_model(model)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        network: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)
        self.network = network.to(self.device).eval().requires_grad_(False)
        """The transformers model. PEFT inserts the adapter's layers into it."""
        self.adapter: Any = None
        """The PEFT model that wraps `network`, or None if there is no adapter."""

        self._available_decoder = FusedDecoder(self.network) if can_fuse(self.network) else None
        self.fused_decoder = self._available_decoder
        """The decoder in use. It is None while the model or its adapter must run through transformers and PEFT."""
        self._enable_tree_attention()

    def _enable_tree_attention(self) -> None:
        """Switch to tree attention, and reject the model if its logits then differ from its ordinary logits."""
        with torch.no_grad():
            expected = self.network(torch.tensor([_CHECK_SEQUENCE], device=self.device)).logits[0].float()
            self.network.set_attn_implementation(TREE_ATTENTION)
            tree = PrefixTree()
            tree.add(_CHECK_SIBLING)
            path = tree.add(_CHECK_SEQUENCE)
            actual = self.logits(self.hidden_states(tree, 0, len(tree))[path])
        tolerance = 0.001 if self.dtype == torch.float32 else 0.1
        matches = (actual - expected).norm() <= tolerance * expected.norm()
        if not matches:
            raise InfrastructureFault(
                f"{self.source.name} is not supported: the torch plugin needs full attention in every layer and "
                "unscaled logits. Use a model that has both, such as Llama, SmolLM2 or Qwen3"
            )

    def new_transcript(self) -> Transcript:
        """Return an empty transcript that uses this model's tokenizer and stop tokens."""
        return Transcript(self.tokenizer, self.network.generation_config.eos_token_id)

    def add_adapter(self, rank: int, alpha: float, seed: int, modules: Sequence[str] | None = None) -> None:
        """Add a new, trainable LoRA adapter to the named linear layers, or to all. This seeds torch's generator.

        Raises JobFault if the model has no layer with one of the names.
        """
        present = {name.rpartition(".")[2] for name, _ in self.network.named_modules()}
        if missing := sorted(set(modules or ()) - present):
            raise JobFault(f"{self.source.name} has no layer named {missing[0]}: remove it from target_modules")
        torch.manual_seed(seed)
        lora_alpha: Any = alpha  # PEFT annotates alpha as an int, but only divides it by the rank.
        targets = list(modules) if modules else "all-linear"
        config = peft.LoraConfig(r=rank, lora_alpha=lora_alpha, target_modules=targets, task_type="CAUSAL_LM")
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
            max_position=max(depths),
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
