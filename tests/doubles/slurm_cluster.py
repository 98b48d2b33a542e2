"""A real Slurm cluster of one node with two pretended GPUs. It listens only on loopback, and needs root."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from lab import wait_until
from loopback import HOST, free_port

_CONFIG = """
ClusterName=tests
SlurmctldHost={machine}({host})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={base}/munge.socket
SlurmUser=root
StateSaveLocation={base}/state
SlurmdSpoolDir={base}/spool
SlurmctldPidFile={base}/controller.pid
SlurmdPidFile={base}/node.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=2
ReturnToService=2
GresTypes=gpu
NodeName=node NodeHostname={machine} NodeAddr={host} CPUs=8 RealMemory=100000 Gres=gpu:a40:2
PartitionName=normal Nodes=node Default=YES MaxTime=600 PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=9
"""


def can_run():
    return os.geteuid() == 0 and all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch")))


class SlurmCluster:
    """Slurm's programs reach this cluster if the variable SLURM_CONF names `config`."""

    def __init__(self):
        self._base = base = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.config = base / "slurm.conf"
        machine, ports = (
            socket.gethostname().partition(".")[0],
            {"controller_port": free_port(), "node_port": free_port()},
        )
        self.config.write_text(_CONFIG.format(base=base, host=HOST, machine=machine, **ports))
        (base / "gres.conf").write_text("Name=gpu Type=a40 File=/dev/null\nName=gpu Type=a40 File=/dev/zero\n")
        (base / "munge.key").write_bytes(os.urandom(128))
        (base / "munge.key").chmod(0o600)
        files = [f"--{name}-file={base}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self._daemons = {}
        self._start("munged", "--foreground", "--force", f"--socket={base}/munge.socket", *files)
        wait_until((base / "munge.socket").exists, 30)
        self.start_controller()
        self._start("slurmd", "-D", "-N", "node")
        self.wait_until_idle()

    def call(self, *command):
        environment = os.environ | {"SLURM_CONF": str(self.config)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=self._base).stdout.strip()

    def queue(self):
        """Return the state of each job that is queued or running."""
        return self.call("squeue", "--noheader", "--format=%T").split()

    def start_controller(self):
        self._start("slurmctld", "-D")

    def stop_controller(self):
        self._stop("slurmctld")

    def wait_until_idle(self):
        self.call("scancel", "--user=root")
        wait_until(lambda: self.call("sinfo", "--noheader", "--partition=normal", "--format=%T") == "idle", 90)

    def close(self):
        for name in reversed(list(self._daemons)):
            self._stop(name)
        shutil.rmtree(self._base, ignore_errors=True)

    def _start(self, name, *arguments):
        with (self._base / f"{name}.out").open("ab") as log:
            environment = os.environ | {"SLURM_CONF": str(self.config)}
            self._daemons[name] = subprocess.Popen([name, *arguments], env=environment, stdout=log, stderr=log)

    def _stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        daemon.wait()
