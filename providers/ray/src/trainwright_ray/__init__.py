"""Provider `ray`: one Ray task for each job, on the user's own cluster."""

from trainwright import Register, hookimpl
from trainwright_ray.provider import RayProvider

__all__ = ["RayProvider"]


@hookimpl
def register_providers(register: Register) -> None:
    register(RayProvider)
