"""Stands in for `tinker.ServiceClient` under the real cookbook. It learns nothing, and keeps what it was sent."""

import asyncio
import itertools
from types import SimpleNamespace

import tinker
import torch
from tinker_cookbook.tokenizer_utils import get_tokenizer

from toy_agent import EDITS, END, SUBMISSION


class Ready:
    """Like the SDK's futures, it can be awaited or asked."""

    def __init__(self, value=None):
        self._value = value

    def result(self):
        return self._value

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        if isinstance(self._value, Exception):
            raise self._value
        return self._value


class PaperTinker:
    """`replies` holds texts and errors to give first. Then each reply is the next edit and a submission."""

    def __init__(self, monkeypatch, agent):
        self._tokenizer, self._edits = get_tokenizer(agent), itertools.cycle(EDITS)
        self.replies, self.sampled, self.updates, self.saved, self.loaded, self.failures = [], [], [], [], [], []
        monkeypatch.setattr(tinker, "ServiceClient", lambda **_: self)
        monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")

    def close(self, status):
        return Ready()

    def create_lora_training_client(self, model, rank, seed):
        return Ready(self)

    def create_training_client_from_state(self, path):
        self.loaded.append((path, "weights"))
        return Ready(self)

    def create_training_client_from_state_with_optimizer(self, path):
        self.loaded.append((path, "weights and optimizer"))
        return Ready(self)

    def save_state(self, name, ttl_seconds):
        self.saved.append((name, ttl_seconds))
        return Ready(SimpleNamespace(path=f"tinker://paper/{name}"))

    save_weights_for_sampler = save_state

    def create_sampling_client(self, model_path, **_):
        return Ready(SimpleNamespace(sample=lambda **request: self._sample(model_path, **request)))

    def _sample(self, path, prompt, num_samples, sampling_params):
        reply = self.replies.pop(0) if self.replies else next(self._edits) + SUBMISSION
        if isinstance(reply, Exception):
            return Ready(reply)
        whole = self._tokenizer.encode(reply + END, add_special_tokens=False)
        tokens = whole[: sampling_params.max_tokens]
        self.sampled.append(
            SimpleNamespace(path=path, prompt=prompt.to_ints(), tokens=tokens, room=sampling_params.max_tokens)
        )
        stop = "stop" if tokens == whole else "length"
        sequence = SimpleNamespace(tokens=tokens, logprobs=[-0.5] * len(tokens), stop_reason=stop, sequence_id=None)
        return Ready(SimpleNamespace(sequences=[sequence], prompt_cache_hit_tokens=10))

    def forward_backward(self, data, loss_fn, loss_fn_config):
        if self.failures:
            return Ready(self.failures.pop(0))
        self.updates.append(SimpleNamespace(data=data, loss=loss_fn))
        outputs = [{"logprobs": tinker.TensorData.from_torch(torch.zeros(d.model_input.length))} for d in data]
        return Ready(SimpleNamespace(loss_fn_outputs=outputs))

    def optim_step(self, adam):
        return Ready(SimpleNamespace(metrics={}))
