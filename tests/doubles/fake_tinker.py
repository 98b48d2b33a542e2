"""A fake `tinker.ServiceClient` for use under the real cookbook. It learns nothing, and records what it is sent."""

import asyncio
import datetime
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import tinker
import torch
from tinker_cookbook.tokenizer_utils import get_tokenizer

from toy_agent import EDITS, END, SUBMISSION

CACHED_TOKENS = 10
"""How many tokens of every prompt are reported as cache hits."""
STALL = object()
"""Stands for a call that never returns."""


class CompletedFuture:
    """Like the SDK's futures, this supports both `await` and `result()`. Awaiting it raises a stored exception."""

    def __init__(self, value=None):
        self._value = value

    def result(self):
        return self._value

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        if self._value is STALL:
            yield from asyncio.Event().wait().__await__()
        if isinstance(self._value, Exception):
            raise self._value
        return self._value


@dataclass
class Sample:
    path: str
    prompt: list[int]
    tokens: list[int]


@dataclass
class Update:
    data: list[tinker.Datum]
    loss: str


class FakeTinker:
    """Acts as the service, training and REST clients. `agent` is the folder of the toy agent's tokenizer.

    Sampling first uses up `replies`, which holds texts, exceptions and STALL. After that, each reply is the toy agent's
    next edit followed by a submission. `update_errors` holds exceptions or STALL for the next updates.

    `sampled`, `updates`, `saved` and `loaded` record the calls that succeeded.
    """

    def __init__(self, monkeypatch, agent):
        self._tokenizer = get_tokenizer(agent)
        self._edits = itertools.cycle(EDITS)
        self.replies = []
        self.update_errors = []
        self.sampled = []
        self.updates = []
        self.saved = []
        self.loaded = []
        self.stored = set()
        self.models = [SimpleNamespace(model_name=agent, trainable=True, max_context_length=65_536)]
        monkeypatch.setattr(tinker, "ServiceClient", lambda **_: self)
        monkeypatch.setattr(tinker, "RestClient", lambda **_: self)
        monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")

    def close(self, status):
        return CompletedFuture()

    def get_server_capabilities(self):
        return CompletedFuture(SimpleNamespace(supported_models=self.models))

    def list_checkpoints(self, training_run):
        """Each saved file has 1 GB, and is a month old."""
        saved_at = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=720)
        files = [SimpleNamespace(tinker_path=path, time=saved_at, size_bytes=10**9) for path in self.stored]
        return CompletedFuture(SimpleNamespace(checkpoints=files))

    def delete_checkpoint_from_tinker_path(self, path):
        self.stored.remove(path)
        return CompletedFuture()

    def create_lora_training_client(self, model, rank, seed, train_unembed):
        assert not train_unembed
        return CompletedFuture(self)

    def create_training_client_from_state(self, path):
        self.loaded.append((path, "weights"))
        return CompletedFuture(self)

    def create_training_client_from_state_with_optimizer(self, path):
        self.loaded.append((path, "weights and optimizer"))
        return CompletedFuture(self)

    def save_state(self, name, ttl_seconds):
        self.saved.append((name, ttl_seconds))
        self.stored.add(f"tinker://fake/{name}")
        return CompletedFuture(SimpleNamespace(path=f"tinker://fake/{name}"))

    save_weights_for_sampler = save_state

    def create_sampling_client(self, model_path, **_):
        return CompletedFuture(SimpleNamespace(sample=lambda **request: self._sample(model_path, **request)))

    def _sample(self, path, prompt, num_samples, sampling_params):
        reply = self.replies.pop(0) if self.replies else next(self._edits) + SUBMISSION
        if isinstance(reply, Exception) or reply is STALL:
            return CompletedFuture(reply)
        all_tokens = self._tokenizer.encode(reply + END, add_special_tokens=False)
        tokens = all_tokens[: sampling_params.max_tokens]
        self.sampled.append(Sample(path, prompt.to_ints(), tokens))
        sequence = SimpleNamespace(
            tokens=tokens,
            logprobs=[-0.5] * len(tokens),
            stop_reason="stop" if tokens == all_tokens else "length",
            sequence_id=None,
        )
        return CompletedFuture(SimpleNamespace(sequences=[sequence], prompt_cache_hit_tokens=CACHED_TOKENS))

    def forward_backward(self, data, loss_fn, loss_fn_config):
        if self.update_errors:
            return CompletedFuture(self.update_errors.pop(0))
        self.updates.append(Update(data, loss_fn))
        outputs = [{"logprobs": tinker.TensorData.from_torch(torch.zeros(datum.model_input.length))} for datum in data]
        return CompletedFuture(SimpleNamespace(loss_fn_outputs=outputs))

    def optim_step(self, adam):
        return CompletedFuture(SimpleNamespace(metrics={}))
