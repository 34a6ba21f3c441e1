"""Warns of a device that a job holds and does not use."""

from tuneguard.api.devices import counts_cards
from tuneguard.api.records import Heartbeat
from tuneguard.api.spec import GPU, Spec


def idle_cards(spec: Spec) -> str | None:
    """Only nvidia.com/gpu sets the number of ranks, since another name may count time slices of one card."""
    if spec.distributed.processes_per_node is None and not spec.gpus:
        for name, count in spec.devices.items():
            if count > 1 and counts_cards(name):
                return (
                    f"Each pod asks for {count:,} of {name} and runs one process, since only {GPU} is counted. "
                    f"If each is a GPU of its own, set distributed.processesPerNode: {count}."
                )
    return None


def unused_devices(spec: Spec, heartbeat: Heartbeat) -> str | None:
    if heartbeat.device == "cpu" and spec.devices:
        return f"The job asks for {', '.join(spec.devices)}, but torch finds no GPU there. It trains on the CPU."
    return idle_cards(spec)
