"""Samples for many conversations at once, from one cached prefix tree."""

import asyncio
import functools
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from trainwright_torch.attention import Memory
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.tree import Tree

_HIDDEN = "hidden"


class Diverged(ArithmeticError):
    """The model's numbers are no longer finite."""


@dataclass
class Request:
    """A completion to sample, and then its outcome. A temperature of 0 is greedy."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    stop: frozenset[int]
    rng: random.Random = field(default_factory=random.Random)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stop


class Sampler:
    """Its cache belongs to one set of weights: make a new sampler after each update.

    It blocks the event loop unless `threaded`. A second thread gets a second team of OpenMP threads, which slows both.
    """

    def __init__(self, learner: Learner, *, for_training: bool = False, threaded: bool = False) -> None:
        self.learner, self._threaded = learner, threaded
        keeps = for_training and learner.stack is not None and learner.device.type == "cpu"
        self._tree, self._memory, self._computed = Tree(), Memory(room_for_products=learner.nodes_a_pass * keeps), 0
        self._waiting: list[tuple[Request, asyncio.Future[None]]] = []
        self._serving: asyncio.Task[None] | None = None
        self._abandoned = threading.Event()

    async def complete(self, request: Request) -> None:
        """Fill a request in, batched with whichever others are waiting."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((request, done))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        await done

    async def _serve(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                sample = functools.partial(self.sample, [request for request, _ in batch])
                await in_model_thread(sample) if self._threaded else sample()
            except asyncio.CancelledError:
                self._abandoned.set()
                raise
            except Exception as error:
                for _, done in batch:
                    if not done.done():
                        done.set_exception(error)
            for _, done in batch:
                if not done.done():
                    done.set_result(None)
            await asyncio.sleep(0)  # Lets those conversations ask again before the next batch forms.

    @torch.no_grad()
    def sample(self, requests: Sequence[Request]) -> None:
        self._forget_all_but(requests)
        active = [(request, self._tree.add(request.prompt)[-1]) for request in requests]
        while active and not self._abandoned.is_set():
            self._compute()
            places = sorted({(node, request.temperature) for request, node in active})
            asking: dict[tuple[int, float], list[Request]] = {place: [] for place in places}
            for request, node in active:
                asking[node, request.temperature].append(request)
            _draw(list(asking.values()), self.learner.logits(self._memory.read(_HIDDEN, [node for node, _ in places])))
            active = [
                (request, self._tree.child(node, request.tokens[-1]))
                for request, node in active
                if not request.stopped and len(request.tokens) < request.max_tokens
            ]

    def known(self, tree: Tree) -> Callable[[int], torch.Tensor] | None:
        """Give up the frozen projections' outputs at another tree's nodes, if all of them have been kept here."""
        products, nodes = self._memory.products, self._tree.locate(tree)
        if products is None or nodes is None or max(nodes) >= self._computed:
            return None
        rows, self._memory.products = torch.tensor(nodes), None
        return lambda projection: products.pop(projection).index_select(0, rows)

    def _compute(self) -> None:
        if len(self._tree) > self.learner.nodes_a_pass:  # They would take more memory than a training pass does.
            self._memory.products = None
        while self._computed < len(self._tree):
            start, stop = self._computed, min(len(self._tree), self._computed + self.learner.nodes_a_prefill)
            self._memory.write(_HIDDEN, start, self.learner.hidden(self._tree, start, stop, self._memory))
            self._computed = stop

    def _forget_all_but(self, requests: Sequence[Request]) -> None:
        """Every cached node costs memory and time, so finished conversations are dropped."""
        live = sorted({node for request in requests for node in self._tree.find(request.prompt)})
        if self._memory.products is None and len(self._tree) - len(live) > self.learner.nodes_a_pass // 2:
            live = [node for node in live if node < self._computed]
            self._memory.keep(live)
            self._tree, self._computed = self._tree.subtree(live), len(live)


def _draw(asking: Sequence[Sequence[Request]], logits: torch.Tensor) -> None:
    """Add a token to each request. Those of one row have one temperature.

    Each has its own generator, so its tokens do not depend on what it is batched with.
    """
    temperatures = logits.new_tensor([[requests[0].temperature] for requests in asking])
    logprobs = torch.log_softmax(logits.div_(temperatures.where(temperatures > 0, 1.0)), dim=-1)
    if logprobs[:, 0].isnan().any():  # One logit that is NaN or too large spoils its whole row.
        raise Diverged("the model's logits are NaN or infinite")
    widest, greedy = max(map(len, asking)), temperatures[:, 0] == 0
    if greedy.all():
        tokens = logprobs.argmax(-1, keepdim=True).expand(-1, widest)
    else:
        cumulative = torch.exp(logprobs, out=logits).cumsum_(-1)
        shares = [[1 - request.rng.random() for request in row] + [1.0] * (widest - len(row)) for row in asking]
        tokens = torch.searchsorted(cumulative, cumulative.new_tensor(shares) * cumulative[:, -1:])
        tokens[greedy] = logprobs[greedy].argmax(-1, keepdim=True)
    for requests, row, chosen in zip(asking, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True):
        for request, token, logprob in zip(requests, row, chosen, strict=False):
            request.tokens.append(token)
            request.logprobs.append(logprob)
