"""A warm pool of rented GPU machines, for any cloud. docs/reference/providers.md explains these public names."""

from trainwright import Register, hookimpl
from trainwright_fleet import commands
from trainwright_fleet.backend import (
    BadHost,
    Clock,
    Machine,
    NoStock,
    Offer,
    Pod,
    PodBackend,
    Refused,
    Throttled,
)
from trainwright_fleet.config import FleetConfig, Rung
from trainwright_fleet.hub_token import check_remote_access, hub_token
from trainwright_fleet.kit import Kit, pack_kit
from trainwright_fleet.kit_machine import KitMachine
from trainwright_fleet.ladders import CheapestPerJob, Ordered
from trainwright_fleet.provider import Fleet
from trainwright_fleet.ssh import SshAccess
from trainwright_fleet.transfer import pack_weights, unpack_outputs

__all__ = [
    "BadHost",
    "Clock",
    "Fleet",
    "FleetConfig",
    "Kit",
    "KitMachine",
    "Machine",
    "NoStock",
    "Offer",
    "Pod",
    "PodBackend",
    "Refused",
    "Rung",
    "SshAccess",
    "Throttled",
    "check_remote_access",
    "hub_token",
    "pack_kit",
    "pack_weights",
    "unpack_outputs",
]


@hookimpl
def register_commands(register: Register) -> None:
    register(commands.pods)
    register(commands.benchmark)


@hookimpl
def register_ladders(register: Register) -> None:
    register(Ordered)
    register(CheapestPerJob)
