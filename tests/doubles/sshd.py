"""OpenSSH's own server on loopback, run by a user who is not root, with a client config that names it."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from lab import wait_until
from loopback import HOST, free_port

_UID = 54321
_MARKER = "SSHD_UNDER_TEST"
_INHERITED = ("HF_", "SSL_", "PIP_", "UV_", "STAND_IN_")
# Where the tests run as root, the server gets a user of its own, who exists only inside its mount namespace. That user
# may read root's files, because Python and the checkout may be among them, but can change nothing of root's.
_AS_ANOTHER_USER = (
    f'mount --bind "$0" /etc/passwd && exec setpriv --reuid={_UID} --regid={_UID} --clear-groups '
    '--inh-caps=+dac_read_search --ambient-caps=+dac_read_search "$@"'
)


def can_run():
    if not (shutil.which("sshd") and shutil.which("ssh")):
        return False
    return os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


class Sshd:
    """A host whose config also names `unplugged`, where nothing listens, and `stranger`, whose key is unknown.

    `programs` is a folder at the front of the host's PATH, and `folder` is where the provider may keep its files.
    """

    def __init__(self, name="box"):
        self._base = base = Path(tempfile.mkdtemp(prefix="sshd-"))
        self.folder, self.programs, self.config = base / "my files", base / "bin", base / "config"
        self.uid = os.geteuid() or _UID
        self._port = free_port()
        self.programs.mkdir()
        for key in ("host_key", "client_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", base / key], check=True)
        (base / "known_hosts").write_text(f"{name} {(base / 'host_key.pub').read_text()}")
        (base / "passwd").write_text(f"{Path('/etc/passwd').read_text()}researcher:x:{_UID}:{_UID}::{base}:/bin/sh\n")
        self.config.write_text(
            f"Host {name} stranger\n Port {self._port}\nHost unplugged\n Port {free_port()}\n"
            f"Host {name}\n HostKeyAlias {name}\nHost {name} stranger unplugged\n HostName {HOST}\n"
            f" User {getpass.getuser() if os.geteuid() else 'researcher'}\n IdentityFile {base}/client_key\n"
            f" UserKnownHostsFile {base}/known_hosts\n StrictHostKeyChecking no\n IdentityAgent none\n"
        )
        if os.geteuid() == 0:
            for path in (base, base / "host_key"):
                os.chown(path, _UID, _UID)
        self.boot()

    def boot(self):
        base = self._base
        variables = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        variables |= {"PATH": f"{self.programs}:/usr/bin:/bin", "HF_HOME": base / "hub", _MARKER: base}
        options = {
            "ListenAddress": f"{HOST}:{self._port}",
            "AuthorizedKeysFile": base / "client_key.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in variables.items() if name != "HF_TOKEN"),
            "ForceCommand": 'echo "Welcome! Login scripts print things."; eval "$SSH_ORIGINAL_COMMAND"',
        }
        command = [shutil.which("sshd"), "-D", "-e", "-f", os.devnull, "-h", base / "host_key"]
        command += [f"-o{name}={value}" for name, value in options.items()]
        if os.geteuid() == 0:
            command = ["unshare", "--mount", "sh", "-c", _AS_ANOTHER_USER, base / "passwd", *command]
        with (base / "sshd.log").open("ab") as log:
            self._server = subprocess.Popen(command, stderr=log)
        wait_until(self._is_listening, 30)

    def disconnect(self):
        """End the server and its connections, and leave the host's other processes running."""
        with contextlib.suppress(psutil.Error):
            sessions = [child for child in psutil.Process(self._server.pid).children(True) if child.name() == "sshd"]
            _kill([psutil.Process(self._server.pid), *sessions])
        self._server.wait()

    def power_off(self):
        """Kill every process that was started through this server, all at once."""
        self.disconnect()
        processes = psutil.process_iter(["environ"])
        _kill([each for each in processes if (each.info["environ"] or {}).get(_MARKER) == str(self._base)])

    def close(self):
        self.power_off()
        shutil.rmtree(self._base, ignore_errors=True)

    def _is_listening(self):
        assert self._server.poll() is None, (self._base / "sshd.log").read_text()
        with socket.socket() as client:
            return client.connect_ex((HOST, self._port)) == 0


def _kill(processes):
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)
