"""A machine that is driven through shell commands, each of which runs one command of a kit."""

import asyncio
import json
import shlex
import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Any

from trainwright import Bundle, JobFolder, Progress
from trainwright_fleet.backend import BadHost, Machine
from trainwright_fleet.kit import pack_kit
from trainwright_fleet.remote.node_daemon import UNUSABLE_HOST_STATUS
from trainwright_fleet.transfer import pack_weights, unpack_outputs

_CALL_SECONDS = 120
_TRANSFER_SECONDS = 1800
_LATEST_KIT = "station.pyz"
"""A link on the machine to the kit that was sent last. Its name is fixed, so that a later release can adopt a job."""


class KitMachine(Machine):
    """Implements `Machine` for any transport that can run a shell command. A subclass implements `run_shell`.

    `root` is a quoted shell word for the machine's folder of kits and jobs. `python` is passed to `pack_kit`, and
    `hf_token` is given to each job.
    """

    def __init__(self, root: str, python: str | None, hf_token: str | None = None) -> None:
        self._root = root
        self._python = python
        self._hf_token = hf_token
        self._sent_kits: set[str] = set()
        self._fetched_checkpoints: dict[str, int] = {}
        """The time of the checkpoint that was fetched last, for each job."""

    @abstractmethod
    async def run_shell(
        self, command: str, stdin: bytes | Path, stdout: Path | None
    ) -> tuple[int | None, bytes, bytes]:
        """Run a POSIX shell command, and return its exit status, its output and its errors.

        With `stdout`, the output goes to that file instead. Cancelling the call must end the command.
        """

    async def prepare(self, bundle: Bundle) -> bool:
        return bool(await self.ask("prepare", kit=await self.send_kit(bundle)))

    async def send_weights(self, key: str, folder: Path) -> bool:
        if await self.ask("has_weights", key):
            return True
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            archive = Path(scratch, "weights.tar")
            count = await asyncio.to_thread(pack_weights, folder, archive)
            await self.ask("receive_weights", key, str(count), stdin=archive)
        return True

    async def send_checkpoint(self, key: str, checkpoint: Path) -> None:
        if not await self.ask("has_started", key):
            await self.ask("receive_checkpoint", key, str(checkpoint.stat().st_size), stdin=checkpoint)

    async def fetch_checkpoint(self, key: str, target: Path) -> bool:
        version = await self.ask("checkpoint_version", key)
        if version is None:
            return False
        size, modified = version
        if self._fetched_checkpoints.get(key) == modified:
            return False
        await self.ask("read_checkpoint", key, str(modified), stdout=target)
        if target.stat().st_size != size:
            raise ConnectionError(f"only {target.stat().st_size} of the {size} bytes of the checkpoint arrived")
        self._fetched_checkpoints[key] = modified
        return True

    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        await self.send_bundle(key, bundle, "start", key, str(seconds))

    async def poll(self, key: str) -> Progress | None:
        progress = await self.ask("poll", key)
        return Progress.model_validate(progress) if progress else None

    async def fetch(self, key: str, folder: JobFolder) -> None:
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            archive = Path(scratch, "outputs.tar")
            await self.ask("pack", key, stdout=archive)
            await asyncio.to_thread(unpack_outputs, archive, folder)

    async def stop(self) -> None:
        await self.ask("stop")

    async def send_bundle(self, key: str, bundle: Bundle, *command: str) -> None:
        """Give a job's bundle to a command of its kit, unless the machine already has that job."""
        kit = await self.send_kit(bundle)
        if await self.ask("has_started", key, kit=kit):
            return
        if self._hf_token:
            await self.ask("receive_token", key, kit=kit, stdin=self._hf_token.encode())
        with tempfile.NamedTemporaryFile() as file:  # From a file, a large bundle does not hold up the event loop.
            await asyncio.to_thread(lambda: Path(file.name).write_text(bundle.model_dump_json(), "utf-8"))
            await self.ask(*command, kit=kit, stdin=Path(file.name))

    async def send_kit(self, bundle: Bundle) -> str:
        """Send a bundle's kit unless the machine has it, and return its name.

        The kit also becomes the latest kit, which serves the commands that do not depend on a bundle.
        """
        kit = await asyncio.to_thread(pack_kit, bundle, self._python)
        if kit.name not in self._sent_kits:
            in_root = f"mkdir -p {self._root} && cd {self._root}"
            if not await self._run(f"{in_root} && if [ -e {kit.name} ]; then echo present; fi"):
                is_whole = (
                    f'[ "$(wc -c < $$.part)" -eq {len(kit.content)} ]'  # A dropped connection ends the input too.
                )
                await self._run(f"{in_root} && cat > $$.part && {is_whole} && mv $$.part {kit.name}", kit.content)
            await self._run(f"{in_root} && ln -sf {kit.name} $$.link && mv $$.link {_LATEST_KIT}")
            self._sent_kits.add(kit.name)
        return kit.name

    async def ask(
        self, *command: str, kit: str = _LATEST_KIT, stdin: bytes | Path = b"", stdout: Path | None = None
    ) -> Any:
        """Run a command of a kit and return its answer. Raises BadHost, ConnectionError or TimeoutError."""
        path = f"{self._root}/{kit}"
        # A container that restarts loses its disk, and the kit with it.
        check = f"[ -e {path} ] || {{ echo the machine has lost its files >&2; exit {UNUSABLE_HOST_STATUS}; }}"
        try:
            output = await self._run(f"{check}; python3 {path} {self._root} {shlex.join(command)}", stdin, stdout)
        except BadHost:
            self._sent_kits.clear()
            raise
        return None if stdout else json.loads(output)

    async def _run(self, command: str, stdin: bytes | Path = b"", stdout: Path | None = None) -> bytes:
        async with asyncio.timeout(_TRANSFER_SECONDS if stdin or stdout else _CALL_SECONDS):
            status, output, errors = await self.run_shell(command, stdin, stdout)
        if status == 0:
            return output
        lines = errors.decode(errors="replace").strip().splitlines()
        message = lines[-1][:600] if lines else f"a command on the machine exited with status {status}"
        raise BadHost(message) if status == UNUSABLE_HOST_STATUS else ConnectionError(message)
