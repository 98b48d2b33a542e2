"""A fake model that gives fixed replies to each item, over vLLM's routes for chat, completions and training."""

import collections
import threading

import trainwright as tw
from loopback import LoopbackServer
from trainwright.rollout.dialects import Native

_CHAT_ROUTE = "/v1/chat/completions"
_TRAINING_ROUTE = "/inference/v1/generate"


class ScriptedModel(LoopbackServer):
    """Replies from `scripts`, which maps an item's prompt to the model's reply in each turn.

    `context` is the context length in tokens. `prompts` records the decoded prompt of each request, by item, and
    `temperatures` records every temperature that was requested.
    """

    def __init__(self, tokenizer, scripts, context):
        super().__init__()
        self.url += "/v1"
        self.tokenizer = tokenizer
        self.scripts = scripts
        self.context = context
        self.prompts = collections.defaultdict(list)
        self.temperatures = set()
        self._lock = threading.Lock()

    def handle(self, request):
        if request.method == "GET":
            return 200, {"object": "list", "data": [{"id": "scripted", "max_model_len": self.context}]}, {}
        with self._lock:
            return self._complete(request.path, request.body)

    def _complete(self, route, body):
        prompt = self._prompt_tokens(route, body)
        if len(prompt) >= self.context:
            return 400, {"error": {"message": f"This model's maximum context length is {self.context} tokens."}}, {}
        tokens, finish_reason = self._sample(prompt, body.get("sampling_params", body))
        choice = {"index": 0, "finish_reason": finish_reason}
        if route == _CHAT_ROUTE:
            turn = tw.Turn(self.tokenizer.decode(tokens[:-1] if finish_reason == "stop" else tokens))
            if body.get("tools"):
                turn = Native().read(turn, (), len(prompt))
            choice["message"] = Native().said(turn)
        else:
            logprobs = [{"token": f"token_id:{token}", "logprob": -0.5} for token in tokens]
            choice |= {"text": "", "token_ids": tokens, "logprobs": {"content": logprobs}}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "total_tokens": len(prompt + tokens)}
        metadata = {"id": "1", "object": "chat.completion", "created": 0, "model": body["model"]}
        return 200, {**metadata, "choices": [choice], "usage": usage}, {}

    def _prompt_tokens(self, route, body):
        if route == _CHAT_ROUTE:
            text = self.tokenizer.apply_chat_template(
                body["messages"],
                tools=body.get("tools"),
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
            return self.tokenizer.encode(text)
        if route == _TRAINING_ROUTE:
            return body["token_ids"]
        return body["prompt"]

    def _sample(self, prompt, sampling_params):
        """Return the tokens of the scripted reply to this prompt, and the finish reason."""
        text = self.tokenizer.decode(prompt)
        item = max(self.scripts, key=text.rfind)  # The current item is the one that appears last in the prompt.
        self.prompts[item].append(text)
        self.temperatures.add(sampling_params["temperature"])
        turn_index = text.rpartition(item)[2].count("<|im_start|>assistant") - 1
        tokens = [*self.tokenizer.encode(self.scripts[item][turn_index]), self.tokenizer.eos_token_id]
        limit = min(sampling_params["max_tokens"], self.context - len(prompt))
        return tokens[:limit], "stop" if len(tokens) <= limit else "length"
