"""Connects to pods over SSH. asyncssh is an optional dependency, so it is imported only when it is used."""

import asyncio
import base64
import json
import os
import shlex
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from trainwright import Bundle, JobFolder, Progress, write_atomically
from trainwright_fleet.backend import BadHost, Machine, Pod
from trainwright_fleet.kit import pack_kit
from trainwright_fleet.remote.node_daemon import UNUSABLE_HOST_STATUS
from trainwright_fleet.transfer import pack_weights, unpack_outputs

_CALL_SECONDS = 120
_TRANSFER_SECONDS = 1800
_LATEST_KIT = '"$TRAINWRIGHT_POD/station.pyz"'
"""A link on the pod to the kit that was sent last. Its name is fixed, so that a later release can adopt the pod."""


class SshAccess:
    """Keeps the SSH keys of one home's pods in `folder`, and connects to those pods as `user`.

    Each pod's host key is generated here, so it is pinned before the first connection. `python` is passed to
    `pack_kit`.
    """

    command = (
        "python3 -c 'import base64,os,sys,zlib;exec(zlib.decompress(base64.b64decode(os.environ[sys.argv[1]])))'"
        " TRAINWRIGHT_WATCHDOG"
    )
    """The container's command. The image needs python3 with pip, and sshd. Port 22 must be reachable."""

    def __init__(self, folder: Path, *, python: str | None = None, user: str = "root") -> None:
        self._folder = folder
        self._python = python
        self._user = user

    def environment(self, name: str, hold_seconds: float, self_delete: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """Generate a host key for a new pod, and return the pod's environment variables. No value needs escaping.

        The pod deletes itself once it has had no job and no call for `hold_seconds`. `self_delete` lists the HTTP
        requests with which it does so. Each has `method`, `url`, `headers` and optionally `json`, in which $NAME stands
        for one of the pod's own environment variables.
        """
        import asyncssh

        host_key = asyncssh.generate_private_key("ssh-ed25519")
        client_public_key = self._client_key().export_public_key().decode()
        write_atomically(self._host_key_path(name), host_key.export_public_key().decode())
        plan = {
            "host_key": host_key.export_private_key().decode(),
            "client_key": client_public_key,
            "hold_seconds": hold_seconds,
            "self_delete": self_delete,
        }
        watchdog = (resources.files(__package__) / "remote/watchdog.py").read_bytes()
        return {
            "TRAINWRIGHT_WATCHDOG": base64.b64encode(zlib.compress(watchdog)).decode(),
            "TRAINWRIGHT_PLAN": base64.b64encode(json.dumps(plan).encode()).decode(),
            "PUBLIC_KEY": client_public_key.strip(),
            "SSH_PUBLIC_KEY": client_public_key.strip(),
        }

    def forget(self, name: str) -> None:
        """Delete the host key of a pod that was not created."""
        self._host_key_path(name).unlink(missing_ok=True)

    async def connect(self, pod: Pod) -> Machine:
        """Connect to a pod that has an address. Raises BadHost if the pod presents another host key."""
        import asyncssh

        assert pod.address
        try:
            connection = await asyncssh.connect(
                *pod.address,
                username=self._user,
                client_keys=[self._client_key()],
                known_hosts=([asyncssh.read_public_key(self._host_key_path(pod.name))], [], []),
                config=None,
                agent_path=None,
                connect_timeout=30,
                keepalive_interval=15,
            )
        except asyncssh.HostKeyNotVerifiable:
            raise BadHost("the pod's SSH host key is not the one that it was given") from None
        return _SshMachine(connection, self._python)

    def _host_key_path(self, name: str) -> Path:
        return self._folder / f"{name}.pub"

    def _client_key(self) -> Any:
        """Return the home's private key, generating it on first use."""
        import asyncssh

        path = self._folder / "client"
        if not path.exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as draft:  # Only the file's owner can read it.
                draft.write(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return asyncssh.read_private_key(path)


class _SshMachine(Machine):
    """Runs the commands of `remote/node_daemon.py` over one SSH connection."""

    def __init__(self, connection: Any, python: str | None) -> None:
        self._connection = connection
        self._python = python
        self._sent_kits: set[str] = set()
        self._fetched_checkpoint: tuple[str, int] | None = None
        """The job and the time of the checkpoint that was fetched last."""

    async def prepare(self, bundle: Bundle) -> bool:
        kit = await self._send_kit(bundle)
        return bool(json.loads(await self._run_kit(kit, "prepare")))

    async def send_weights(self, key: str, folder: Path) -> bool:
        if json.loads(await self._run_kit(_LATEST_KIT, "has_weights", key)):
            return True
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            archive = Path(scratch, "weights.tar")
            count = await asyncio.to_thread(pack_weights, folder, archive)
            arguments = ("receive_weights", key, str(count))
            await self._run_kit(_LATEST_KIT, *arguments, stdin=str(archive), timeout=_TRANSFER_SECONDS)
        return True

    async def send_checkpoint(self, key: str, checkpoint: Path) -> None:
        if not json.loads(await self._run_kit(_LATEST_KIT, "has_started", key)):
            arguments = ("receive_checkpoint", key, str(checkpoint.stat().st_size))
            await self._run_kit(_LATEST_KIT, *arguments, stdin=str(checkpoint), timeout=_TRANSFER_SECONDS)

    async def fetch_checkpoint(self, key: str, target: Path) -> bool:
        version = json.loads(await self._run_kit(_LATEST_KIT, "checkpoint_version", key))
        if version is None:
            return False
        size, modified = version
        if self._fetched_checkpoint == (key, modified):
            return False
        arguments = ("read_checkpoint", key, str(modified))
        await self._run_kit(_LATEST_KIT, *arguments, stdout=str(target), timeout=_TRANSFER_SECONDS)
        if target.stat().st_size != size:
            raise ConnectionError(f"only {target.stat().st_size} of the {size} bytes of the checkpoint arrived")
        self._fetched_checkpoint = (key, modified)
        return True

    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        kit = await self._send_kit(bundle)
        if json.loads(await self._run_kit(kit, "has_started", key)):  # An adopted job's data is not sent again.
            return
        with tempfile.NamedTemporaryFile() as file:  # From a file, a large bundle does not hold up the event loop.
            await asyncio.to_thread(lambda: Path(file.name).write_text(bundle.model_dump_json(), "utf-8"))
            await self._run_kit(kit, "start", key, str(seconds), stdin=file.name, timeout=_TRANSFER_SECONDS)

    async def poll(self, key: str) -> Progress | None:
        progress = json.loads(await self._run_kit(_LATEST_KIT, "poll", key))
        return Progress.model_validate(progress) if progress else None

    async def fetch(self, key: str, folder: JobFolder) -> None:
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            archive = Path(scratch, "outputs.tar")
            await self._run_kit(_LATEST_KIT, "pack", key, stdout=str(archive), timeout=_TRANSFER_SECONDS)
            await asyncio.to_thread(unpack_outputs, archive, folder)

    async def stop(self) -> None:
        await self._run_kit(_LATEST_KIT, "stop")

    async def close(self) -> None:
        self._connection.abort()

    async def _send_kit(self, bundle: Bundle) -> str:
        """Send a bundle's kit once, and return its quoted path on the pod.

        The kit also becomes the latest kit, which serves the commands that do not depend on a bundle.
        """
        kit = await asyncio.to_thread(pack_kit, bundle, self._python)
        path = f'"$TRAINWRIGHT_POD/{kit.name}"'
        if kit.name not in self._sent_kits:
            commands = [
                f"cat > {path}.part",
                f'[ "$(wc -c < {path}.part)" -eq {len(kit.content)} ]',  # A dropped connection also ends the input.
                f"mv {path}.part {path}",
                f"ln -sf {kit.name} {_LATEST_KIT}",
            ]
            await self._run(" && ".join(commands), input=kit.content)
            self._sent_kits.add(kit.name)
        return path

    async def _run_kit(self, kit: str, *arguments: str, **options: Any) -> bytes:
        # A container that restarts loses its disk, and the kit with it.
        check = f"[ -e {kit} ] || {{ echo the container restarted >&2; exit {UNUSABLE_HOST_STATUS}; }}"
        return await self._run(f'{check}; python3 {kit} "$TRAINWRIGHT_POD" {shlex.join(arguments)}', **options)

    async def _run(self, command: str, timeout: float = _CALL_SECONDS, **options: Any) -> bytes:
        """Run a shell command and return its output. Raises BadHost or ConnectionError if it fails."""
        async with asyncio.timeout(timeout):
            running = await self._connection.create_process(command, encoding=None, **options)
            try:
                process = await running.wait()
            finally:
                running.close()  # A transfer that was cancelled must not go on using the connection.
        if process.exit_status == 0:
            return bytes(process.stdout or b"")
        lines = process.stderr.decode(errors="replace").strip().splitlines()
        message = lines[-1][:600] if lines else f"a command on the pod exited with status {process.exit_status}"
        if process.exit_status == UNUSABLE_HOST_STATUS:
            raise BadHost(message)
        raise ConnectionError(message)
