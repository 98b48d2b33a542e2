"""Batched sampling for many conversations, which share one prefix tree and one KV cache if the model allows it."""

import asyncio
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from trainwright_torch.attention import FrozenOutputLookup
from trainwright_torch.choices import TokenChoices
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.padded_batches import generate
from trainwright_torch.prefix_tree import PrefixTree


class DivergenceError(ArithmeticError):
    """The model's logits, loss or gradient are NaN or infinite."""


@dataclass
class CompletionRequest:
    """One completion to sample. The sampler fills in `tokens` and `logprobs`. A temperature of 0 is greedy."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    stop_tokens: frozenset[int]
    rng: random.Random = field(default_factory=random.Random)
    """Each request has its own generator, so its tokens do not depend on the other requests in its batch."""
    choices: TokenChoices | None = None
    """If this is set, the completion is one of these token sequences."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        """Whether the completion has reached a stop token or its length limit."""
        stopped = bool(self.tokens) and self.tokens[-1] in self.stop_tokens
        return stopped or len(self.tokens) >= self.max_tokens


class _ActiveRequest(NamedTuple):
    request: CompletionRequest
    last_node: int
    """The tree node of the request's latest token. Its hidden state predicts the next token."""


class Sampler:
    """Samples completions from a learner. Its cache is valid for one set of weights, so make a new one per update.

    With `for_training`, the sampler also saves the frozen linear layers' outputs for the training pass that follows.
    It can do so only on a CPU and with the fused decoder.

    Sampling blocks the event loop unless `threaded` is set. Leave it unset if the main thread also runs torch: each
    thread gets its own team of OpenMP threads, and two teams slow each other down.
    """

    def __init__(self, learner: Learner, *, for_training: bool = False, threaded: bool = False) -> None:
        self.learner = learner
        self._threaded = threaded
        saves_frozen_outputs = for_training and learner.fused_decoder is not None and learner.device.type == "cpu"
        self._cache = KVCache(frozen_output_capacity=learner.max_training_nodes if saves_frozen_outputs else 0)
        self._tree = PrefixTree()
        self._cached_nodes = 0
        """The tree's nodes below this number are in the cache. The rest still have to go through the model."""
        self._waiting: list[tuple[CompletionRequest, asyncio.Future[None]]] = []
        self._batch_loop: asyncio.Task[None] | None = None
        self._cancelled = threading.Event()
        self._token_choices: dict[tuple[str, ...], TokenChoices] = {}

    def token_choices(self, texts: Sequence[str]) -> TokenChoices:
        """Return the tokens of these replies. Every item of a task has the same list, so it is tokenised only once."""
        key = tuple(texts)
        if key not in self._token_choices:
            transcript = self.learner.new_transcript()
            self._token_choices[key] = TokenChoices([*transcript.encode(text), transcript.end] for text in texts)
        return self._token_choices[key]

    async def complete(self, request: CompletionRequest) -> None:
        """Fill in the request, in one batch with all the other requests that are waiting.

        Raises DivergenceError if the model's logits are not finite.
        """
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((request, done))
        if self._batch_loop is None or self._batch_loop.done():
            self._batch_loop = asyncio.create_task(self._run_batches())
        await done

    async def _run_batches(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            requests = [request for request, _ in batch]
            try:
                if self._threaded:
                    await in_model_thread(self.sample, requests)
                else:
                    self.sample(requests)
            except asyncio.CancelledError:
                self._cancelled.set()  # A thread cannot be cancelled, so `sample` checks this flag before each token.
                raise
            except Exception as error:
                for _, done in batch:
                    if not done.done():
                        done.set_exception(error)
            for _, done in batch:
                if not done.done():
                    done.set_result(None)
            # Yielding lets these conversations submit their next requests before the next batch is formed.
            await asyncio.sleep(0)

    @torch.no_grad()
    def sample(self, requests: Sequence[CompletionRequest]) -> None:
        """Fill in all the requests as one batch, blocking until they are finished.

        Raises DivergenceError if the model's logits are not finite.
        """
        if not self.learner.uses_prefix_tree:
            for batch in self._padded_batches(requests):
                self._sample_padded(batch)
            return
        self._evict_unused_nodes(requests)
        active = [_ActiveRequest(request, self._tree.add(request.prompt)[-1]) for request in requests]
        while active and not self._cancelled.is_set():
            self._compute_new_nodes()
            self._sample_next_tokens(active)
            active = [
                _ActiveRequest(request, self._tree.add_child(last_node, request.tokens[-1]))
                for request, last_node in active
                if not request.finished
            ]

    def _padded_batches(self, requests: Sequence[CompletionRequest]) -> Iterator[list[CompletionRequest]]:
        """Group requests of similar length, so that each batch fits in memory and within the model's positions."""
        learner = self.learner
        batch: list[CompletionRequest] = []
        for request in sorted(requests, key=lambda request: len(request.prompt)):
            length = len(request.prompt) + max(each.max_tokens for each in (*batch, request))
            fits = length <= learner.max_positions and length * (len(batch) + 1) <= 8 * learner.max_training_nodes
            if batch and not (fits and (learner.can_pad_prompts or len(request.prompt) == len(batch[0].prompt))):
                yield batch
                batch = []
            batch.append(request)
        if batch:
            yield batch

    def _sample_padded(self, batch: Sequence[CompletionRequest]) -> None:
        def choose(logits: torch.Tensor) -> list[int | None]:
            rows = [row for row, request in enumerate(batch) if not request.finished]
            _append_tokens([[batch[row]] for row in rows], logits[rows])
            return [None if request.finished or self._cancelled.is_set() else request.tokens[-1] for request in batch]

        prompts = [request.prompt for request in batch]
        generate(self.learner.network, prompts, max(request.max_tokens for request in batch), choose)

    def take_frozen_outputs(self, training_tree: PrefixTree) -> FrozenOutputLookup | None:
        """Hand over the frozen linear layers' outputs for a training pass, or return None if any node lacks them.

        The outputs can be taken only once, and each layer's output can be looked up only once. That frees their memory
        while the training pass allocates its own.
        """
        outputs = self._cache.frozen_outputs
        nodes = self._tree.matching_nodes(training_tree)
        if outputs is None or nodes is None or max(nodes) >= self._cached_nodes:
            return None
        self._cache.frozen_outputs = None
        rows = torch.tensor(nodes)
        return lambda linear_index: outputs.pop(linear_index).index_select(0, rows)

    def _compute_new_nodes(self) -> None:
        """Run the nodes that are not yet cached through the model, in chunks."""
        if len(self._tree) > self.learner.max_training_nodes:
            # The frozen outputs of this many nodes would take more memory than a training pass does.
            self._cache.frozen_outputs = None
        while self._cached_nodes < len(self._tree):
            start = self._cached_nodes
            stop = min(len(self._tree), start + self.learner.max_prefill_nodes)
            self._cache.write_hidden_states(start, self.learner.hidden_states(self._tree, start, stop, self._cache))
            self._cached_nodes = stop

    def _sample_next_tokens(self, active: Sequence[_ActiveRequest]) -> None:
        """Append one token to each request. Requests that draw from the same distribution share a row of logits."""
        groups: dict[tuple[int, float, tuple[int, ...]], list[CompletionRequest]] = {}
        for request, last_node in active:
            allowed = tuple(request.choices.next_tokens(request.tokens)) if request.choices else ()
            groups.setdefault((last_node, request.temperature, allowed), []).append(request)
        rows = sorted(groups)
        logits = self.learner.logits(self._cache.read_hidden_states([node for node, _, _ in rows]))
        _append_tokens([groups[row] for row in rows], logits)

    def _evict_unused_nodes(self, requests: Sequence[CompletionRequest]) -> None:
        """Drop the nodes that no request's prompt uses, once there are enough of them to be worth a copy.

        Every cached node costs memory and attention time. Nothing is dropped while frozen outputs are being saved,
        because training needs the nodes of finished conversations too.
        """
        used_nodes: set[int] = set()
        for request in requests:
            used_nodes.update(self._tree.longest_prefix(request.prompt))
        unused_count = len(self._tree) - len(used_nodes)
        if self._cache.frozen_outputs is None and unused_count > self.learner.max_training_nodes // 2:
            kept = sorted(node for node in used_nodes if node < self._cached_nodes)
            self._cache.keep_only(kept)
            self._tree = self._tree.subtree(kept)
            self._cached_nodes = len(kept)


def _append_tokens(groups: Sequence[Sequence[CompletionRequest]], logits: torch.Tensor) -> None:
    """Draw a token for each request, and append the token and its log-probability to the request.

    The requests in `groups[i]` have the same temperature and allowed tokens, and draw from `logits[i]`. To avoid
    allocating more tensors of the vocabulary's size, this function overwrites `logits`.
    """
    for row, (request, *_) in zip(logits, groups, strict=True):
        if request.choices:
            allowed = request.choices.next_tokens(request.tokens)
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
    temperatures = logits.new_tensor([[group[0].temperature] for group in groups])
    is_greedy = temperatures[:, 0] == 0
    divisors = temperatures.where(temperatures > 0, 1.0)
    logprobs = torch.log_softmax(logits.div_(divisors), dim=-1)
    # One NaN or overflowing logit makes its whole row NaN, so checking the first column is enough.
    if logprobs[:, 0].isnan().any():
        raise DivergenceError("the model's logits are NaN or infinite")

    # `tokens` has a row per group and a column per request. The rows of smaller groups are padded.
    largest_group = max(len(group) for group in groups)
    if is_greedy.all():
        tokens = logprobs.argmax(-1, keepdim=True).expand(-1, largest_group)
    else:
        # This is inverse transform sampling. The draws are scaled by each row's total, which rounding moves off 1.
        cumulative = torch.exp(logprobs, out=logits).cumsum_(-1)
        draws = cumulative.new_tensor([_uniform_draws(group, largest_group) for group in groups])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        tokens[is_greedy] = logprobs[is_greedy].argmax(-1, keepdim=True)

    token_logprobs = logprobs.gather(1, tokens)
    for group, group_tokens, group_logprobs in zip(groups, tokens.tolist(), token_logprobs.tolist(), strict=True):
        for request, token, logprob in zip(group, group_tokens, group_logprobs, strict=False):  # Skips the padding.
            request.tokens.append(token)
            request.logprobs.append(logprob)


def _uniform_draws(requests: Sequence[CompletionRequest], length: int) -> list[float]:
    """Draw a number in (0, 1] from each request's generator, and pad the list to `length`.

    Zero is excluded because it would select the first token even if that token had no probability.
    """
    draws = [1 - request.rng.random() for request in requests]
    padding = [1.0] * (length - len(draws))
    return draws + padding
