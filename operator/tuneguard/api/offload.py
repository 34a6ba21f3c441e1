"""What a job keeps off its GPUs."""

from typing import Literal

from tuneguard.api.spec import Spec

Part = Literal["optimizer", "weights"]
ZERO_OPTIONS: dict[Part, str] = {"optimizer": "offload_optimizer", "weights": "offload_param"}


def offloaded(spec: Spec, offload: bool) -> dict[Part, str]:
    """Where each such part is: "cpu", or DeepSpeed's "nvme". The job's own DeepSpeed config has the last word."""
    if spec.distributed.strategy == "ddp":
        return {}
    zero = (spec.distributed.config or {}).get("zero_optimization")
    parts: list[Part] = ["optimizer"] if spec.zero_stage == 2 else ["optimizer", "weights"]
    places = {}
    for part in parts:
        own = zero.get(ZERO_OPTIONS[part]) if isinstance(zero, dict) else None
        places[part] = (own.get("device") if isinstance(own, dict) else None) or ("cpu" if offload else "none")
    return {part: str(place) for part, place in places.items() if place != "none"}
