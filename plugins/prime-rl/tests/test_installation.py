"""Tests the machine checks, and the installation with real git and uv on a small repository in prime-rl's place."""

import concurrent.futures
import os
import shutil
import sys
import types

import pytest
import uv

from installing import run
from stand_in_installation import GPUS
from trainwright import InfrastructureFault
from trainwright_prime_rl import installation

PROJECT = """[project]
name = "prime-rl"
version = "0.8.0"
requires-python = ">=3.11"
"""


def commit(repository):
    """Commit every file, and return the commit's hash."""
    git = ("git", "-C", repository, "-c", "user.name=T", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false")
    run(*git, "add", ".")
    run(*git, "commit", "-m", "Work")
    return run(*git, "rev-parse", "HEAD").strip()


def set_free_disk_gb(monkeypatch, gb):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=gb * 1e9))


@pytest.fixture
def remotes(tmp_path, monkeypatch):
    """Create local repositories in GitHub's place, and return their folder.

    The pinned commit has a submodule at an SSH address. It is followed by a commit that must not be installed.
    """
    remotes = tmp_path / "github" / "PrimeIntellect-ai"
    main, submodule = remotes / "prime-rl.git", remotes / "verifiers.git"
    settings = {"GIT_ALLOW_PROTOCOL": "file", "UV_OFFLINE": "1", "UV_PYTHON": sys.executable}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for repository in (main, submodule):
        run("git", "init", repository)
    (submodule / "README").write_text("A submodule.")
    commit(submodule)
    run("git", "-C", main, "submodule", "add", submodule, "deps/verifiers")
    address = "git@github.com:PrimeIntellect-ai/verifiers.git"
    run("git", "config", "--file", main / ".gitmodules", "submodule.deps/verifiers.url", address)
    (main / "pyproject.toml").write_text(PROJECT)
    run(uv.find_uv_bin(), "lock", "--project", main)
    monkeypatch.setattr(installation, "COMMIT", commit(main))
    monkeypatch.setattr(installation, "GITHUB", f"{remotes.parent.as_uri()}/")
    (main / "later").touch()
    commit(main)
    set_free_disk_gb(monkeypatch, 100)
    return remotes


def test_concurrent_and_repeated_calls_install_only_once(remotes, folder, capfd):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(installation.install, [folder / "prime-rl"] * 2))
    assert (folder / "prime-rl/deps/verifiers/README").exists()
    assert not (folder / "prime-rl/later").exists()
    assert run(folder / "prime-rl/.venv/bin/python", "-c", "print(1)") == "1\n"
    shutil.rmtree(remotes)
    installation.install(folder / "prime-rl")
    assert capfd.readouterr().err.count("installing prime-rl") == 1


def test_a_failed_installation_can_be_resumed(remotes, folder):
    (remotes / "verifiers.git").rename(remotes / "away")
    with pytest.raises(InfrastructureFault, match="installing prime-rl failed: git ended with status"):
        installation.install(folder / "prime-rl")
    (remotes / "away").rename(remotes / "verifiers.git")
    installation.install(folder / "prime-rl")
    assert (folder / "prime-rl/deps/verifiers/README").exists()


def test_a_folder_with_other_files_and_a_full_disk_are_refused_before_anything_is_written(remotes, folder, monkeypatch):
    (folder / "thesis.tex").touch()
    with pytest.raises(InfrastructureFault, match="holds other files"):
        installation.install(folder)
    set_free_disk_gb(monkeypatch, 12)
    with pytest.raises(InfrastructureFault, match=r"needs 40 GB of disk.* 12.0 GB free"):
        installation.install(folder / "prime-rl")
    assert [path.name for path in folder.iterdir() if path.suffix != ".lock"] == ["thesis.tex"]


def test_setup_reports_the_trainer_and_the_evaluator(lab, prime_rl):
    lines = lab.json("setup", "--set", "inner.type=prime-rl", "--set", "evaluator.type=vllm")
    assert lines["inner"].endswith("works on NVIDIA A40 and NVIDIA A40, driver 575.57.08")
    assert lines["evaluator"].startswith("vllm: prime-rl v0.8.0")
    assert lab.json("setup")["inner"] == "stand_in: needs no set-up"


@pytest.mark.parametrize(
    "gpus, cause",
    [
        (GPUS[:1], "needs 2 GPUs.*visible here: 1"),
        ([gpu.replace("575.57.08", "550.54") for gpu in GPUS], "driver is 550.54"),
        ([GPUS[0], "1, GPU-bbb, Tesla T4, 575.57.08, 7.5"], "Tesla T4 is too old"),
    ],
)
def test_an_unsuitable_machine_is_refused_before_anything_is_installed(prime_rl, folder, monkeypatch, gpus, cause):
    monkeypatch.setenv(installation.FOLDER_VARIABLE, str(folder / "new"))
    monkeypatch.setattr(installation, "GITHUB", folder.as_uri())
    prime_rl.set_gpus(*gpus)
    with pytest.raises(InfrastructureFault, match=cause):
        installation.prepare_installation(2)
    assert not (folder / "new").exists()


def test_setup_explains_a_missing_nvidia_driver(lab, monkeypatch):
    monkeypatch.setenv("PATH", os.fspath(lab.folder))
    code, _, err = lab.cli("setup", "--set", "inner.type=prime-rl")
    assert code == 1
    assert "need NVIDIA GPUs, and nvidia-smi could not list any" in err


def test_the_gpu_check_runs_a_real_cuda_operation(prime_rl):
    prime_rl.set_shell_program("python", f'CUDA_VISIBLE_DEVICES= exec "{sys.executable}" "$@"')
    with pytest.raises(InfrastructureFault, match=r"a CUDA operation failed: \w+Error: .*(CUDA|NVIDIA)"):
        installation.prepare_installation(1)


def test_gpu_uuids_in_cuda_visible_devices_are_converted_to_indices(prime_rl, monkeypatch):
    prime_rl.set_gpus(*GPUS, "2, GPU-ccc, NVIDIA A40, 575.57.08, 8.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ccc,0")
    assert installation.prepare_installation(2).environment["CUDA_VISIBLE_DEVICES"] == "2,0"


def test_a_machine_without_a_c_compiler_is_refused(prime_rl, monkeypatch):
    monkeypatch.setenv("PATH", str(prime_rl.folder.with_name("system")))
    monkeypatch.delenv("CC", raising=False)
    prime_rl.folder.with_name("system").joinpath("gcc").unlink()
    with pytest.raises(InfrastructureFault, match="need a C compiler"):
        installation.prepare_installation(1)
