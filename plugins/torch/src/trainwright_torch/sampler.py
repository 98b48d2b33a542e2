"""The queue of completions to sample. Finished requests leave the batch, and waiting requests join it."""

import asyncio
import threading
from collections.abc import Sequence

import torch

from trainwright_torch.checkpoints import Checkpoints
from trainwright_torch.choices import TokenChoices
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.padded_batches import complete_one_batch
from trainwright_torch.tree_decoder import TreeDecoder


class Sampler:
    """Samples completions from a learner. Its cache is valid for one set of weights, so make a new one per update.

    With `for_training`, the sampler also saves checkpoints for the training step that follows, where it can.

    Sampling blocks the event loop unless `threaded` is set. Leave it unset if the main thread also runs torch: each
    thread gets its own team of OpenMP threads, and two teams slow each other down.
    """

    def __init__(self, learner: Learner, *, for_training: bool = False, threaded: bool = False) -> None:
        self.learner = learner
        self._threaded = threaded
        self._decoder = TreeDecoder(learner, for_training=for_training)
        self._queue: dict[CompletionRequest, asyncio.Future[None]] = {}
        """The unfinished requests, oldest first, and what their callers are waiting for."""
        self._loop: asyncio.Task[None] | None = None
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
        """Fill in the request, in one batch with other requests. Raises DivergenceError if logits are not finite."""
        done = self._queue[request] = asyncio.get_running_loop().create_future()
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run_queue())
        await done

    def sample(self, requests: Sequence[CompletionRequest]) -> None:
        """Fill in all the requests, and block until they are finished. Raises DivergenceError as `complete` does."""
        while unfinished := [request for request in requests if not request.finished]:
            self._run_round(unfinished)

    def end_sampling(self) -> Checkpoints | None:
        """Free the cache, and return the checkpoints if any were saved. The sampler cannot sample afterwards."""
        return self._decoder.end_sampling()

    async def _run_queue(self) -> None:
        while requests := [request for request, done in self._queue.items() if not done.cancelled()]:
            try:
                if self._threaded:
                    await in_model_thread(self._run_round, requests)
                else:
                    self._run_round(requests)
            except asyncio.CancelledError:
                self._cancelled.set()  # A thread cannot be cancelled, so decoding checks this flag before each token.
                raise
            except Exception as error:
                self._forget_cache()
                for request in requests:
                    if not (done := self._queue.pop(request)).done():
                        done.set_exception(error)
            else:
                for request in requests:
                    if request.finished and not (done := self._queue.pop(request)).done():
                        done.set_result(None)
            # Yielding lets these conversations submit their next requests before the next round is formed.
            await asyncio.sleep(0)

    @torch.inference_mode()
    def _run_round(self, requests: Sequence[CompletionRequest]) -> None:
        def run() -> None:
            if not (unfinished := [request for request in requests if not request.finished]):
                return
            if self.learner.uses_prefix_tree:
                self._decoder.run_round(unfinished, self._cancelled.is_set)
            else:
                complete_one_batch(self.learner, unfinished, self._cancelled.is_set)

        self.learner.sizes.retrying(run, after_failure=self._forget_cache)

    def _forget_cache(self) -> None:
        """Start afresh after a failed round, which may have left nodes in the tree that were never computed."""
        self._decoder = TreeDecoder(self.learner, for_training=False)
