"""The controller's calls to the cluster. Ray is slow to import, so it is imported on first use."""

import contextlib
import io
import logging
import os
import tempfile
import textwrap
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from trainwright import Bundle, InfrastructureFault, JobFolder, Progress, get_logger
from trainwright_fleet import Kit, pack_weights
from trainwright_ray.config import RayConfig

_CALL_SECONDS = 120
_LONGEST_ERROR = 600
"""Ray's errors can hold whole tracebacks. This many characters are enough for those that give a remedy."""
_ON_THE_HEAD_NODE = {"node:__internal_head__": 0.001}
_CONNECT_LOCK = threading.Lock()

log = get_logger("ray")


class Cluster:
    """Manages one home's jobs, each through a `JobActor` that is named by the job's key.

    Every method blocks, so call it from a thread. Every method raises InfrastructureFault if Ray fails.
    """

    def __init__(self, config: RayConfig, namespace: str, scratch: Path) -> None:
        self._config = config
        self._namespace = namespace
        self._scratch = scratch

    def launch(self, key: str, bundle: Bundle, kit: Kit) -> None:
        """Start a job, unless the cluster already has a job with this key."""
        config, resources = self._config, self._resources_for(bundle)
        with self._connected() as ray:
            from trainwright_ray import on_cluster

            if key not in self.job_keys():
                self._check_a_node_fits(ray, resources)
            ray.cloudpickle.register_pickle_by_value(on_cluster)
            actor_class = ray.remote(on_cluster.JobActor).options(
                name=key,
                namespace=self._namespace,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=0,
                resources=_ON_THE_HEAD_NODE,
            )
            actor = actor_class.remote()
            _, launched_with = _wait(ray, actor.state.remote())
            if launched_with:
                return
            if not hasattr(actor, "write_input"):  # An earlier release created this actor, and never started its task.
                self.cancel(key)
                actor = actor_class.remote()
            _upload(ray, actor, "bundle", io.BytesIO(bundle.model_dump_json().encode()))
            weight_files = self._upload_weights(ray, actor, bundle.weights_folder) if bundle.weights_folder else 0
            resumes = self._upload_checkpoint(ray, actor, key, bundle)
            arguments = (config.node_folder, key, kit.name, kit.content, weight_files, resumes)
            _wait(ray, actor.launch.remote(resources, *arguments))

    def check_room_for(self, bundle: Bundle) -> None:
        """Raise InfrastructureFault unless the cluster can be reached and has a node for such a job."""
        with self._connected() as ray:
            self._check_a_node_fits(ray, self._resources_for(bundle))

    def progress(self, key: str) -> Progress | None:
        """Return a job's progress, or None once it has ended."""
        with self._connected() as ray:
            progress, resources = _wait(ray, self._actor(ray, key).state.remote())
            if progress and progress["stage"] == "waiting for a node":
                self._check_a_node_fits(ray, resources)
        return Progress.model_validate(progress) if progress else None

    def download_outputs(self, key: str, archive: Path) -> None:
        """Write the outputs of a job that has ended to a tar file. Raises InfrastructureFault if its task failed."""
        with self._connected() as ray, archive.open("wb") as file:
            actor = self._actor(ray, key)
            if error := _wait(ray, actor.error.remote()):
                raise InfrastructureFault(f"the job's Ray task failed: {error}")
            while chunk := _wait(ray, actor.read.remote(file.tell())):
                file.write(chunk)

    def download_checkpoint(self, key: str, file: IO[bytes], known_number: int, stop: threading.Event) -> int:
        """Write a job's latest checkpoint to a file, unless its number is `known_number`, and return its number.

        The number is 0 while the job has no checkpoint. Setting `stop` makes the download fail after its current chunk.
        """
        with self._connected() as ray:
            actor = self._actor(ray, key)
            if not hasattr(actor, "open_checkpoint"):  # An earlier release started this job.
                return known_number
            number, size = _wait(ray, actor.open_checkpoint.remote())
            while number != known_number and file.tell() < size:
                chunk = _wait(ray, actor.read_checkpoint.remote(number, file.tell()))
                if not chunk or stop.is_set():
                    raise InfrastructureFault("the download of the checkpoint was interrupted")
                file.write(chunk)
        return int(number)

    def cancel(self, key: str) -> None:
        """Stop a job, and wait until its actor is gone."""
        with self._connected() as ray:
            if key not in self.job_keys():
                return
            actor = self._actor(ray, key)
            with contextlib.suppress(ray.exceptions.RayError):
                _wait(ray, actor.end.remote())
            ray.kill(actor)
            deadline = time.monotonic() + _CALL_SECONDS
            while key in self.job_keys() and time.monotonic() < deadline:
                time.sleep(0.05)

    def job_keys(self) -> list[str]:
        with self._connected() as ray:
            actors = ray.util.list_named_actors(all_namespaces=True)
        return [actor["name"] for actor in actors if actor["namespace"] == self._namespace]

    def _resources_for(self, bundle: Bundle) -> dict[str, float]:
        config = self._config
        return {"CPU": config.cpus, "GPU": bundle.gpus if config.gpus is None else config.gpus, **config.resources}

    def _actor(self, ray: Any, key: str) -> Any:
        return ray.get_actor(key, namespace=self._namespace)

    def _upload_weights(self, ray: Any, actor: Any, folder: Path) -> int:
        """Send a tar of the weights to a job's actor, and return the number of files in it."""
        with tempfile.NamedTemporaryFile(dir=self._scratch, suffix=".tar") as archive:
            count = pack_weights(folder, Path(archive.name))
            _upload(ray, actor, "weights", archive)
        return count

    def _upload_checkpoint(self, ray: Any, actor: Any, key: str, bundle: Bundle) -> bool:
        """Send the home's checkpoint to a job's actor, and return whether the actor has it. This never raises."""
        if bundle.checkpoint_folder is None:
            return False
        try:
            with checkpoint_in(bundle.checkpoint_folder).open("rb") as file:
                _upload(ray, actor, "checkpoint", file)
        except FileNotFoundError:
            return False
        except Exception as error:
            log.warning("a checkpoint could not be sent", job=key, cause=repr(error))
            return False
        return True

    def _check_a_node_fits(self, ray: Any, resources: Mapping[str, float]) -> None:
        """Raise InfrastructureFault if no node has these resources, because Ray would leave the task pending."""
        if self._config.autoscaling:
            return
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for node in nodes:
            if all(node.get(name, 0) >= amount for name, amount in resources.items()):
                return
        largest = {name: max((node.get(name, 0) for node in nodes), default=0) for name in resources}
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in resources.items() if amount)
        available = ", ".join(f"{amount:g} {name}" for name, amount in largest.items())
        raise InfrastructureFault(
            f"no node of the Ray cluster has {wanted}; the most on any is {available}. "
            "Set provider.gpus, or provider.autoscaling if such a node can be started"
        )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        """Yield the `ray` module, connected to the cluster, and turn Ray's errors into InfrastructureFault."""
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Under `uv run`, Ray would upload the working folder, with the keys in its .env. It reads this on import.
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        import ray

        with _CONNECT_LOCK:
            if not ray.is_initialized():
                self._connect(ray)
        try:
            yield ray
        except (ray.exceptions.RayError, ConnectionError, ValueError) as error:
            raise InfrastructureFault(f"Ray at {self._config.address} failed: {_one_line(error)}") from error

    def _connect(self, ray: Any) -> None:
        address = self._config.address
        ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False  # A program may have imported Ray before.
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            advice = "Check that the cluster is up"
            if "version mismatch" in str(error).lower():
                advice = "Install the cluster's versions of Ray and Python on this machine"
            elif "token authentication" in str(error).lower():
                advice = "This machine and the cluster need the same token, and the same RAY_AUTH_MODE"
            elif not address.startswith("ray://"):
                advice += '. This address works only on one of its nodes. From elsewhere, use "ray://HOST:10001"'
            raise InfrastructureFault(f"Ray at {address} failed: {_one_line(error)} {advice}") from error


def _one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), _LONGEST_ERROR, placeholder=" …")


def checkpoint_in(folder: Path) -> Path:
    """Return the path of the checkpoint in a bundle's `checkpoint_folder`."""
    return folder / JobFolder(folder).checkpoint.name


def _upload(ray: Any, actor: Any, name: str, file: IO[bytes]) -> None:
    """Send one of a job's inputs to its actor. It goes one chunk at a time, so it may exceed Ray's object store."""
    from trainwright_ray.on_cluster import CHUNK_BYTES

    offset = 0
    while chunk := file.read(CHUNK_BYTES):
        _wait(ray, actor.write_input.remote(name, offset, ray.put(chunk)))
        offset += len(chunk)


def _wait(ray: Any, call: Any) -> Any:
    """Return the result of a remote call."""
    return ray.get(call, timeout=_CALL_SECONDS)
