"""Transformers' `generate` and llama.cpp's server as evaluators. Both get the same prompts as token ids."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx

import trainwright as tw


def load_for_peer(model, dtype):
    import torch
    import transformers

    from trainwright_torch.devices import avoid_cudnn_attention

    avoid_cudnn_attention()  # The peers' shapes change all the time too.
    folder = tw.download_model(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        device_map="cuda" if torch.cuda.is_available() else None,
        use_kernels=not model.is_folder,  # They come from the Hub, and the random model must need no download.
    )
    return network, transformers.AutoTokenizer.from_pretrained(folder)


class GreedyPolicy:
    def __init__(self, tokenizer, complete):
        self.transcript = tw.Transcript(tokenizer)
        self.complete = complete

    async def act(self, messages, tools):
        prompt = self.transcript.prompt(messages, tools)
        return self.transcript.record(prompt, await self.complete(list(prompt)), (), full=False)


class TransformersEvaluator(tw.Evaluator):
    name = "transformers"
    stays_warm = True

    class Config(tw.Table):
        dtype: str = "float32"
        batch_size: int = 64
        cache: str = "dynamic"
        continuous_batching: dict | None = None
        """With these settings, `generate_batch` runs in place of `generate`."""

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        network, tokenizer = load_for_peer(model, self.config.dtype)
        waiting = []

        def generate_continuously(prompts):
            import transformers

            settings = transformers.GenerationConfig(
                max_new_tokens=limits.max_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id
            )
            batching = transformers.ContinuousBatchingConfig(**self.config.continuous_batching)
            outputs = network.generate_batch(prompts, settings, batching).values()
            assert not any(output.error for output in outputs)  # A failure would otherwise count as a fast reply.
            return [output.generated_tokens for output in outputs]

        def generate(prompts):
            if self.config.continuous_batching is not None:
                return generate_continuously(prompts)
            inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(network.device)
            output = network.generate(
                **inputs, max_new_tokens=limits.max_tokens, do_sample=False, cache_implementation=self.config.cache
            )
            end = tokenizer.eos_token_id
            replies = output[:, inputs["input_ids"].shape[1] :].tolist()
            return [reply[: reply.index(end) + 1] if end in reply else reply for reply in replies]

        async def complete(prompt):
            done = asyncio.get_running_loop().create_future()
            waiting.append((prompt, done))
            await asyncio.sleep(0)  # The other items add their prompts meanwhile.
            waiting.sort(key=lambda entry: len(entry[0]))  # Prompts of similar lengths need little padding.
            while waiting:
                prompts, futures = zip(*waiting[: self.config.batch_size], strict=True)
                del waiting[: self.config.batch_size]
                for future, reply in zip(futures, generate(list(prompts)), strict=True):
                    future.set_result(reply)
            return await done

        yield tw.Serving(lambda: GreedyPolicy(tokenizer, complete), concurrency=1024, hardware=self.name)


class LlamaCppEvaluator(tw.Evaluator):
    name = "llama_cpp"
    stays_warm = True

    class Config(tw.Table):
        dtype: str = "float16"
        slots: int = 32
        flash_attention: str = "off"

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        import transformers

        from gguf_files import write_gguf

        folder = tw.download_model(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        pool = httpx.Limits(max_connections=self.config.slots)
        client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=None, limits=pool, trust_env=False)

        async def complete(prompt):
            body = {"prompt": prompt, "n_predict": limits.max_tokens, "return_tokens": True}
            response = await client.post(
                "/completion", json=body | {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
            )
            return response.raise_for_status().json()["tokens"]

        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(folder, Path(scratch, "model.gguf"), self.config.dtype)
            server = subprocess.Popen(self.command(Path(scratch, "model.gguf"), port, limits))
            try:
                await wait_until_healthy(client, server)
                yield tw.Serving(lambda: GreedyPolicy(tokenizer, complete), concurrency=1024, hardware=self.name)
            finally:
                server.kill()
                await client.aclose()

    def command(self, weights, port, limits):
        import torch

        options = {
            "model": weights,
            "host": "127.0.0.1",
            "port": port,
            "parallel": self.config.slots,
            "ctx-size": self.config.slots * limits.context_tokens,
            "flash-attn": self.config.flash_attention,
            "threads": torch.get_num_threads(),
            "cache-ram": 0,
        }
        flags = [part for name, value in options.items() for part in (f"--{name}", str(value))]
        return ["llama-server", "--offline", "--no-webui", "--log-disable", *flags]


async def wait_until_healthy(client, server):
    while server.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            if (await client.get("/health")).is_success:
                return
        await asyncio.sleep(0.2)
    raise RuntimeError(f"llama-server ended with the code {server.returncode}")


@tw.hookimpl
def register_evaluators(register):
    register(TransformersEvaluator)
    register(LlamaCppEvaluator)
