"""A program that runs SkyRL 0.4.0's Tinker-compatible server on loopback and on a CPU, patched for tinker 0.38.

It runs in its own virtual environment, because SkyRL pins an old tinker. skyrl_server.py creates that environment and
starts this program.
"""

import argparse
import datetime
import json
import sys
import tarfile
import types
from pathlib import Path

import transformers  # noqa: F401  This must be imported before peft is replaced.
from skyrl.tinker.types import RenderedModelInput


class LoraConfig(dict):
    """Replaces `peft.LoraConfig`, which SkyRL uses only to write an adapter's config file."""

    def save_pretrained(self, folder):
        Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **self}))


def render_model_input(inputs):
    """Replace SkyRL's renderer with one for prompts that contain only text."""
    rendered = []
    for model_input in inputs:
        tokens = [token for chunk in model_input.chunks for token in chunk.tokens]
        rendered.append(RenderedModelInput(prompt_ids=tokens))
    return rendered


def replace_module(name, **members):
    module = types.ModuleType(name)
    module.__dict__.update(members)
    sys.modules[name] = module


def run_engine():
    """Run the process that trains and samples. The API process starts it."""
    from skyrl.backends.jax import JaxBackendImpl

    original_load = JaxBackendImpl.load_sampler_weights

    # SkyRL loads a sampler's weights over the trainer's adapter, so sampling from an old checkpoint undoes training.
    # This gives each model a second adapter, named with "#s", that is used only for sampling.
    def load_into_sampling_adapter(self, batch):
        for model in set(batch.all_model_ids):
            if model and f"{model}#s" not in self.models:
                JaxBackendImpl.create_model(self, f"{model}#s", self.models[model].lora_config)
        ids = [model and f"{model}#s" for model in batch.all_model_ids]
        return original_load(self, batch.model_copy(update={"all_model_ids": ids}))

    JaxBackendImpl.load_sampler_weights = load_into_sampling_adapter
    from skyrl.tinker.engine import main

    main()


def add_missing_routes(api):
    """Add or replace the routes where tinker 0.38 expects more than SkyRL provides."""
    from fastapi import Depends, Request, Response

    def replace_route(path):
        routes = api.app.router.routes
        routes[:] = [route for route in routes if getattr(route, "path", "") != path]
        return api.app.post(path)

    @replace_route("/api/v1/asample")
    async def asample(body: api.SampleRequest, request: Request, db=Depends(api.get_session)):
        future = await api.asample(body, request, db)
        ids = [f"{future.request_id}:{i}" for i in range(body.num_samples)]
        return {**future.model_dump(), "sample_sequence_ids": ids}

    @api.app.post("/api/v1/sessions/{session_id}/finish")
    async def finish(session_id: str):
        return Response(status_code=204)

    @replace_route("/api/v1/load_weights")
    async def load_weights(body: dict, request: Request, db=Depends(api.get_session)):
        if not body.get("model_id"):  # tinker 0.38 expects this request to create the model.
            source = await api.get_model(db, api.types.TinkerPath.parse(body["path"]).primary_id)
            model = body["model_id"] = f"{body['session_id']}:train:{body['model_seq_id']}"
            create = api.types.CreateModelInput(lora_config=source.lora_config)
            future = await api.create_future(db, api.types.RequestType.CREATE_MODEL, model, create)
            db.add(
                api.ModelDB(
                    model_id=model,
                    base_model=source.base_model,
                    lora_config=source.lora_config,
                    status="created",
                    request_id=future,
                    session_id=body["session_id"],
                )
            )
            await db.commit()
        return await api.load_weights(api.LoadWeightsRequest(**body), request, db)


def add_download_routes(api):
    """Add Tinker's routes for downloading weights. They serve SkyRL's PEFT archive, encrypted as Tinker would."""
    import pyrage
    from fastapi import Depends, Request, Response

    recipients = {}
    original_response = api.raw_json_response

    def with_external_weights_path(payload):
        result = json.loads(payload or "null")
        if str((result or {}).get("path")).endswith("/download"):
            model = result["path"].removeprefix("tinker://").partition("/")[0]
            return {"type": "save_weights_external", "path": f"tinker://{model}/external_weights/download"}
        return original_response(payload)

    api.raw_json_response = with_external_weights_path

    @api.app.post("/api/v1/save_weights_external")
    async def save_external(body: dict, db=Depends(api.get_session)):
        public_keys = body["age_encryption_recipients"]
        recipients[body["model_id"]] = [pyrage.x25519.Recipient.from_str(key) for key in public_keys]
        save_request = api.SaveWeightsForSamplerRequest(model_id=body["model_id"], path=body["path"])
        return await api.save_weights_for_sampler(save_request, db)

    @api.app.get("/api/v1/training_runs/{model}/checkpoints/{name:path}/external_weights_urls")
    async def urls(model: str, name: str, request: Request):
        folder = f"{request.base_url}files/{model}/{name.rpartition('/')[2]}"
        by_file = {f"{file}.age": f"{folder}/{file}" for file in ("adapter_config.json", "adapter_model.safetensors")}
        return {"urls": by_file, "expires": datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)}

    @api.app.get("/files/{model}/{name}/{file}")
    async def download(model: str, name: str, file: str, request: Request):
        with tarfile.open(api.checkpoint_file_path(request, model, name, api.types.CheckpointType.SAMPLER)) as archive:
            (member,) = (member for member in archive if member.name.endswith(file))
            return Response(pyrage.encrypt(archive.extractfile(member).read(), recipients[model]))


def run_api():
    import uvicorn
    from skyrl.tinker import api
    from skyrl.tinker.config import EngineConfig, add_model, config_to_argv

    api._build_uv_run_cmd_engine = lambda _, config: [sys.executable, __file__, "engine", *config_to_argv(config)]
    parser = argparse.ArgumentParser()
    add_model(parser, EngineConfig)
    parser.add_argument("--port", type=int, default=8000)
    options = vars(parser.parse_args())
    port = options.pop("port")
    api.app.state.engine_config = EngineConfig.model_validate(options)
    add_missing_routes(api)
    add_download_routes(api)
    uvicorn.run(api.app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    # These two modules would import torch, which the JAX back end does not need.
    replace_module("peft", LoraConfig=LoraConfig)
    replace_module("skyrl.backends.renderer", render_model_input=render_model_input)
    if sys.argv[1:2] == ["engine"]:
        del sys.argv[1]
        run_engine()
    else:
        run_api()
