"""Runs commands on a host through the `ssh` program, so that the user's config, agent and jump hosts all apply."""

import asyncio
import contextlib
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from trainwright_fleet import BadHost, KitMachine
from trainwright_ssh.config import SshConfig

_SSH_FAILED = 255
_START_OF_OUTPUT = "trainwright output follows"
"""A host's login scripts may print something, so a command's own output starts after this line."""
_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "ConnectTimeout": "20",
    "ServerAliveInterval": "10",
    "ServerAliveCountMax": "3",
    # All commands share one connection, which ends by itself if the controller is killed.
    "ControlMaster": "auto",
    "ControlPersist": "60",
}
_ADVICE = {
    "Host key verification failed": "Its key is unknown or has changed. Check the key, and accept it with `ssh {host}`",
    "Permission denied": "`ssh {host}` must work without a password: add your key there, and to your SSH agent here",
    "Can't open user config|Bad configuration option|bad configuration options": "Correct the SSH config",
}


class Connection(KitMachine):
    """One host. Its calls raise BadHost if trying again cannot help, and ConnectionError or TimeoutError if it may."""

    def __init__(self, host: str, config: SshConfig, hf_token: str | None) -> None:
        # Hosts often share the user's home folder, and each needs its own installation and locks.
        super().__init__(f'{shlex.quote(config.host_folder.removeprefix("~/"))}/"$(uname -n)"', config.python, hf_token)
        self.host = host
        self._config_file = config.ssh_config
        self._socket_folder: Path | None = None

    async def run_shell(
        self, command: str, stdin: bytes | Path, stdout: Path | None
    ) -> tuple[int | None, bytes, bytes]:
        # The login shell may be one such as fish, and other users must not read a job's hidden items.
        script = f"sh -c {shlex.quote(f'umask 077; echo {_START_OF_OUTPUT}; {command}')}"
        with contextlib.ExitStack() as stack:
            output, errors = (stack.enter_context(tempfile.TemporaryFile(dir=stdout and stdout.parent)) for _ in "12")
            source = stack.enter_context(stdin.open("rb")) if isinstance(stdin, Path) else subprocess.PIPE
            process = await asyncio.create_subprocess_exec(
                *self._ssh(), script, stdin=source, stdout=output, stderr=errors, start_new_session=True
            )
            try:
                await process.communicate(None if isinstance(stdin, Path) else stdin)
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()
            errors.seek(0)
            complaint = errors.read()
            if process.returncode == _SSH_FAILED:
                self._raise_if_permanent(complaint.decode(errors="replace"))
            output.seek(0)
            while (line := output.readline()) and not line.endswith(f"{_START_OF_OUTPUT}\n".encode()):
                pass
            if stdout:
                with stdout.open("wb") as target:
                    await asyncio.to_thread(shutil.copyfileobj, output, target)
            return process.returncode, output.read(), complaint

    async def answers(self) -> bool:
        """Return whether the host can be reached now."""
        with contextlib.suppress(BadHost):
            return (await self.run_shell("true", b"", None))[0] == 0
        return False

    async def close(self) -> None:
        if self._socket_folder:
            *options, host = self._ssh()
            await asyncio.to_thread(subprocess.run, [*options, "-O", "exit", host], capture_output=True)
            shutil.rmtree(self._socket_folder, ignore_errors=True)
            self._socket_folder = None

    def _ssh(self) -> list[str]:
        # A socket's path must be short, which that of the usual temporary folder may not be.
        self._socket_folder = self._socket_folder or Path(tempfile.mkdtemp(prefix="trainwright-", dir="/tmp"))
        options = _OPTIONS | {"ControlPath": str(self._socket_folder / "ssh")}
        config = ["-F", str(self._config_file.expanduser())] if self._config_file else []
        return ["ssh", *config, *(f"-o{name}={value}" for name, value in options.items()), self.host]

    def _raise_if_permanent(self, complaint: str) -> None:
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, complaint):
                raise BadHost(f"{complaint.strip().splitlines()[-1]} {advice.format(host=self.host)}")
