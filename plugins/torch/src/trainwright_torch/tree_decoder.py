"""Decodes many sequences on one prefix tree, with one KV cache."""

from collections.abc import Callable, Iterable, Sequence

import torch

from trainwright_torch.attention import Attention, DecodeAttention, DecodeStep
from trainwright_torch.checkpoints import Checkpoints
from trainwright_torch.completion import CompletionRequest, append_tokens
from trainwright_torch.cpu import release_freed_memory
from trainwright_torch.devices import has_fbgemm
from trainwright_torch.fused_linear import FusedLora
from trainwright_torch.graphed_decoding import FixedShapeAttention, GraphedSteps
from trainwright_torch.learner import Learner
from trainwright_torch.paged_attention import PagedAttention
from trainwright_torch.pass_attention import PassAttention
from trainwright_torch.prefix_tree import ROOT, PrefixTree

TOKENS_PER_ROUND = 32
"""Waiting requests can join only between rounds, and each round starts by copying its requests' keys and values."""
_MOST_ROWS_FOR_FLOAT32_LORA = 64
"""On a CPU, starting a bfloat16 product takes longer than the whole of so small a product in float32."""


class TreeDecoder:
    """Extends completions in rounds. Between rounds, every node of its tree is in its cache."""

    def __init__(self, learner: Learner, *, for_training: bool) -> None:
        self._learner = learner
        self._tree = PrefixTree()
        self._cache = learner.new_cache()
        self._checkpoints: Checkpoints | None = None
        # A GPU has the memory for large training passes anyway, and its graphs of decoding steps save no states.
        if for_training and learner.fused_decoder and learner.device.type == "cpu":
            self._checkpoints = Checkpoints(learner.fused_decoder, self._tree)
        self._loras: dict[torch.dtype, Sequence[FusedLora]] = {}

    def run_round(self, unfinished: Iterable[CompletionRequest], is_cancelled: Callable[[], bool]) -> None:
        """Add up to `TOKENS_PER_ROUND` tokens to the first requests, of which it takes as many as fit in memory."""
        # Sorting makes neighbours of the requests that share a prefix, so that they land in the same block.
        requests = sorted(self._admit(unfinished), key=lambda request: request.sequence)
        steps = min(TOKENS_PER_ROUND, max(request.max_tokens - len(request.tokens) for request in requests))
        last_nodes = self._prefill(requests)
        compute = self._plan_steps(last_nodes, steps)

        node_of_row = dict(enumerate(last_nodes))
        for _ in range(steps):
            node_of_row = {
                row: self._tree.add_child(node, (requests[row].tokens or requests[row].prompt)[-1])
                for row, node in node_of_row.items()
                if not requests[row].finished
            }
            if not node_of_row or is_cancelled():
                return
            step = DecodeStep(node_of_row)
            self._draw([(requests[row], index) for row, index in step.input_of_row.items()], compute(step))

    def end_sampling(self) -> Checkpoints | None:
        """Free the cache, and return the checkpoints of all nodes if there was room for them."""
        self._cache = self._learner.new_cache()
        return self._checkpoints

    def _admit(self, unfinished: Iterable[CompletionRequest]) -> list[CompletionRequest]:
        """Return the first requests that the cache can hold at their full lengths, and make room for them."""
        limit = self._learner.sizes.cached_tokens
        admitted: list[CompletionRequest] = []
        prompts, reply_tokens, needed = PrefixTree(), 0, 0
        for request in unfinished:
            prompts.add(request.prompt)
            reply_tokens += request.max_tokens
            if admitted and len(prompts) + reply_tokens > limit:
                break
            admitted.append(request)
            needed = len(prompts) + reply_tokens
        self._make_room(admitted, needed)
        return admitted

    def _make_room(self, requests: Sequence[CompletionRequest], needed: int) -> None:
        """Prepare for requests that can come to `needed` nodes. If the cache cannot keep the other nodes, drop them."""
        limit = self._learner.sizes.cached_tokens
        if needed > limit // 2:  # A smaller cache fits beside the memory that the next training pass will reuse.
            release_freed_memory()
        used = {node for request in requests for node in self._tree.longest_prefix(request.sequence)}
        if len(self._tree) - len(used) + needed > limit and len(used) < len(self._tree):
            kept = sorted(used)
            self._cache.keep_only(kept)
            self._tree = self._tree.subtree(kept)
            self._checkpoints = None  # They are stored under the nodes' old numbers.

    def _prefill(self, requests: Sequence[CompletionRequest]) -> list[int]:
        """Add all but the last token of each request to the tree and to the cache, and return the latest nodes."""
        sequences = [request.sequence[:-1] for request in requests]
        first_new = len(self._tree)
        last_nodes = [self._tree.add(sequence)[-1] if sequence else ROOT for sequence in sequences]
        most_nodes = len(self._tree) + sum(request.max_tokens - len(request.tokens) for request in requests)
        self._cache.reserve(most_nodes)
        if self._checkpoints:
            self._checkpoints.reserve(min(most_nodes, self._learner.sizes.checkpointed_tokens))
        size = self._learner.sizes.pass_tokens
        for start in range(first_new, len(self._tree), size):
            nodes = range(start, min(start + size, len(self._tree)))
            self._compute(nodes, PassAttention(self._tree, nodes, self._cache, self._learner.device))
        return last_nodes

    def _plan_steps(self, last_nodes: Sequence[int], steps: int) -> Callable[[DecodeStep], torch.Tensor]:
        """Return a function that computes the hidden states of a step's inputs, in the way that suits the device."""
        decoder, recorder = self._learner.fused_decoder, self._learner.graph_recorder
        if decoder and recorder:
            fixed = FixedShapeAttention(self._tree, last_nodes, steps, self._cache, self._learner.device)
            arguments = (fixed.tokens, fixed.positions, fixed, self._fused_loras(self._learner.dtype))
            return GraphedSteps(fixed, lambda: decoder.hidden_states(*arguments), recorder)
        attention = self._choose_attention(last_nodes, steps)

        def compute(step: DecodeStep) -> torch.Tensor:
            attention.begin_step(step)
            return self._compute(step.nodes, attention)

        return compute

    def _choose_attention(self, last_nodes: Sequence[int], steps: int) -> DecodeAttention | PagedAttention:
        if self._learner.device.type == "cpu" and has_fbgemm():
            paged = PagedAttention(self._tree, last_nodes, steps, self._cache)
            # Partly filled pages make the copy larger than the cache itself.
            if paged.is_worthwhile(most_copied_keys=3 * self._learner.sizes.cached_tokens // 2):
                return paged
        return DecodeAttention(self._tree, last_nodes, steps, self._cache, self._learner.device)

    def _compute(self, nodes: Sequence[int], attention: Attention) -> torch.Tensor:
        is_small = self._learner.device.type == "cpu" and len(nodes) <= _MOST_ROWS_FOR_FLOAT32_LORA
        loras = self._fused_loras(torch.float32 if is_small else self._learner.dtype)
        if len(self._tree) > self._learner.sizes.checkpointed_tokens:
            self._checkpoints = None
        save = self._checkpoints.saving(nodes) if self._checkpoints else None
        return self._learner.hidden_states(self._tree, nodes, attention, loras, save)

    def _fused_loras(self, dtype: torch.dtype) -> Sequence[FusedLora]:
        if dtype not in self._loras:
            self._loras[dtype] = self._learner.fuse_loras(dtype)
        return self._loras[dtype]

    def _draw(self, requests_and_inputs: Sequence[tuple[CompletionRequest, int]], hidden_states: torch.Tensor) -> None:
        """Append a token to each request. `hidden_states` has a row for each input of the step."""
        size = self._learner.sizes.logit_rows
        for start in range(0, len(requests_and_inputs), size):
            requests, inputs = zip(*requests_and_inputs[start : start + size], strict=True)
            distinct = {index: row for row, index in enumerate(dict.fromkeys(inputs))}
            logits = self._learner.logits(hidden_states[list(distinct)])
            if len(distinct) < len(requests):
                rows = torch.tensor([distinct[index] for index in inputs], device=logits.device)
                logits = logits.index_select(0, rows)
            append_tokens(requests, logits.float())
