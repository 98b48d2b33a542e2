"""How the provider connects. `ray.init` is replaced, so Ray itself never starts."""

import pytest
import ray

from trainwright import InfrastructureFault
from trainwright_ray import RayProvider


@pytest.mark.parametrize(
    "error, advice",
    [
        (RuntimeError("Version mismatch: The cluster was started with Ray 2.9"), "Install the cluster's versions"),
        (RuntimeError("Token authentication is enabled." + " Here is what to do." * 25), "the same token"),
        (RuntimeError("No node info found matching attributes"), "ray://HOST:10001"),
    ],
)
async def test_a_failure_is_explained_and_the_working_folder_is_never_uploaded(folder, monkeypatch, error, advice):
    def init(**_):
        assert not ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        raise error

    monkeypatch.setattr(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(InfrastructureFault, match=f"{error} .*{advice}"):
        await RayProvider(RayProvider.Config(address="127.0.0.1:6379"), folder).recover()
