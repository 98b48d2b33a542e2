"""Tests of the provider `ssh` against OpenSSH's server on loopback, which runs as a user who is not root."""

import asyncio
import json
import stat
import sys
from pathlib import Path

import psutil
import pytest

import sshd
from clouds import eventually
from lab import wait_until
from long_jobs import LongJobChecks
from stand_ins import SUBMIT, Script, edit
from trainwright import InfrastructureFault, testing
from trainwright_ssh import SshProvider, job
from trainwright_ssh.connection import Connection

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not sshd.can_run(), reason="OpenSSH's server cannot run here")]

TOKEN = "hf_the_users_secret_token"


@pytest.fixture
def host(lab, monkeypatch):
    monkeypatch.setattr(job, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    for folder in (lab.folder, lab.signals):  # The stand-ins report to the test through files.
        folder.chmod(0o777)
    server = sshd.Sshd()
    table = {"hosts": ["box"], "ssh_config": str(server.config), "host_folder": str(server.folder)}
    server.table = table | {"python": sys.executable, "poll_seconds": 0.2}
    with Path("trainwright.toml").open("a") as config:
        config.write("[provider]\ntype = 'ssh'\n")
        config.writelines(f"{key} = {json.dumps(value)}\n" for key, value in server.table.items())
    yield server
    server.close()


def with_gpus(host, *lines):
    (host.programs / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
    (host.programs / "nvidia-smi").chmod(0o755)


def episode_of(process):
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    return json.loads(out)


class TestConformance(LongJobChecks, testing.ProviderSuite):
    plugin = SshProvider

    @pytest.fixture(autouse=True)
    def configure(self, host):
        self.config = host.table
        self.folder.chmod(0o777)

    def test_a_job_resumes_from_its_checkpoint_after_a_reboot(self, host):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            await self.wait_for_checkpoint(provider, handle)
            await asyncio.to_thread(host.power_off)
            await asyncio.sleep(1)
            assert "does not answer" in (await provider.poll(handle)).warning
            await asyncio.to_thread(host.boot)
            await self.check_that_it_resumes(provider, handle)

        self.drive(check(self.provider(), self.interruptible_bundle()))

    def test_a_job_is_given_up_only_when_another_host_shows_that_the_network_works(self, host):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            await self.wait_for_checkpoint(provider, handle)
            await asyncio.to_thread(host.disconnect)
            await asyncio.sleep(2)
            assert await provider.poll(handle)
            await asyncio.to_thread(spare.boot)
            fault = (await self.finish(provider, handle)).fault
            assert fault.kind == "infrastructure" and fault.message.startswith("box: ")
            await provider.cancel(handle)
            assert list(await provider.recover()) == ["key-1"], "the job must be removed once its host is back"
            await self.check_that_it_resumes(provider, await provider.start(bundle, "key-2"))

        spare = sshd.Sshd("spare")
        try:
            spare.disconnect()
            host.config.write_text(spare.config.read_text() + host.config.read_text())
            self.config = {**host.table, "hosts": ["box", "spare"], "lost_minutes": 0.01, "host_folder": "jobs"}
            self.drive(check(self.provider(), self.interruptible_bundle()))
        finally:
            spare.close()

    def test_cancelling_a_job_that_has_just_finished_loses_nothing(self, host):
        async def check(first, restarted, bundle):
            handle = await first.start(bundle, "key-1")
            await first.close()
            await eventually(lambda: list(host.folder.glob("*/jobs/*/ended")))
            await restarted.cancel(handle)
            assert not list(host.folder.glob("*/jobs/*"))
            host.power_off()
            assert (await self.finish(restarted, await restarted.start(bundle, "key-1"))).scores

        self.drive(check(self.provider(), self.provider(), self.bundle()))

    def test_a_late_second_fetch_that_breaks_off_leaves_the_result_alone(self, monkeypatch):
        async def break_off(connection, key, folder):
            raise ConnectionError("the connection broke")

        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            result = await self.finish(provider, handle)
            monkeypatch.setattr(Connection, "fetch", break_off)
            with pytest.raises(ConnectionError):  # Another provider in this home has only now seen the job end.
                await provider._job("key-1")._fetch_outputs(bundle, "")
            assert result.scores and await self.finish(provider, handle) == result

        self.drive(check(self.provider(), self.bundle()))

    @pytest.mark.parametrize("name, cause", [("stranger", "key is unknown or has changed"), ("unplugged", "refused")])
    def test_a_host_that_cannot_be_trusted_or_reached_gets_nothing(self, host, name, cause):
        self.config = {**host.table, "hosts": [name]}
        with pytest.raises(InfrastructureFault, match=cause):
            self.drive(self.provider().start(self.bundle(), "key-1"))
        assert not host.folder.exists()


def test_a_real_torch_episode(lab, host, toy):
    lab.run_real_torch_episode(toy)
    assert not list(host.folder.glob("*/jobs/*"))


@pytest.mark.skipif(not Path("/usr/bin/python3").exists(), reason="the host has no Python of its own")
def test_doctor_installs_the_libraries_once_and_a_run_then_uses_them(lab, host):
    Path("task.toml").write_text("family = 'calc_chain'\neval_items = 16\n")
    config = Path("trainwright.toml")
    config.write_text(config.read_text().replace("python =", "# python =").replace('["box"]', '["unplugged", "box"]'))
    checks = {check["name"]: check for check in lab.json("doctor", "--config", config, code=1)["checks"]}
    assert [name for name, check in checks.items() if not check["ok"]] == ["host unplugged"], checks
    installed = {path: path.stat().st_mtime_ns for path in host.folder.glob("*/kits/*/ready")}
    assert lab.json("run")["status"] == "completed"
    assert {path: path.stat().st_mtime_ns for path in host.folder.glob("*/kits/*/ready")} == installed
    assert list(host.folder.glob("*/environments/*/lib/*/site-packages/pydantic"))
    assert (host.folder.stat().st_uid, stat.S_IMODE(host.folder.stat().st_mode)) == (host.uid, 0o700)


def test_a_job_survives_a_dropped_connection_and_a_killed_controller(lab, host):
    lab.hold("train")
    first = lab.spawn("run")
    wait_until(lambda: lab.arrivals("train"))
    host.disconnect()
    assert "does not answer" in next(line for line in first.stderr if "its job is waited for" in line)
    first.kill()
    host.boot()
    lab.release("train")
    assert episode_of(lab.spawn("run"))["status"] == "completed"
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 1)


async def test_each_free_gpu_that_is_large_enough_runs_one_job(lab, host):
    with_gpus(host, "GPU-a, 24564, 3", "GPU-busy, 24564, 9000", "GPU-small, 8192, 0", "GPU-b, 46068, 400")
    Path("task.toml").write_text(Path("task.toml").read_text() + "[limits]\ngpu_memory_gb = 24\n")
    lab.hold("train")
    async with lab.engine() as engine:
        playing = asyncio.gather(*(engine.run_episode(engine.task(), Script(SUBMIT), seed) for seed in range(3)))
        await eventually(lambda: len(lab.arrivals("train")) >= 2, 120)
        await asyncio.sleep(2)
        gpus = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in lab.arrivals("train")]
        lab.release("train")
        assert sorted(gpus) == ["GPU-a", "GPU-b"]
        assert {episode.status for episode in await playing} == {"completed"}


def test_a_host_that_failed_its_preflight_is_tried_again_once_it_is_repaired(lab, host):
    python = ("--set", f"provider.python={host.programs / 'python'}")
    assert "No such file" in lab.json("run", *python, code=1)["error"]
    (host.programs / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (host.programs / "python").chmod(0o755)
    assert lab.json("run", *python)["status"] == "completed"


REWARD_FOR_SECRECY = """
def token_is_hidden(task, rollout):
    import os
    try:
        seen = open(f"/proc/{os.getppid()}/environ").read()
    except OSError:
        seen = ""
    return float("hf_the" not in seen + str(os.environ))

RUBRIC = [correct, progress, token_is_hidden]
"""


@pytest.mark.parametrize("is_sent", [False, True])
async def test_the_hub_token_is_sent_only_on_request_and_never_reaches_agent_code(lab, host, monkeypatch, is_sent):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    lab.hold("train")
    agent = Script(edit("RUBRIC = [correct, progress]", REWARD_FOR_SECRECY, "environment.py"), SUBMIT)
    playing = asyncio.create_task(lab.episode(agent, f"provider.send_hf_token={is_sent}"))
    (runner,) = await eventually(lambda: lab.arrivals("train"), 120)
    assert psutil.Process(runner).environ().get("HF_TOKEN") == (TOKEN if is_sent else None)
    lab.release("train")
    steps = Path((await playing).path, "metrics.jsonl").read_text().splitlines()
    assert {json.loads(step)["rubric"]["token_is_hidden"] for step in steps} == {1}
    files = [path for folder in (lab.home, host.folder) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
