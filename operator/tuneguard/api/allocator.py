"""The environment variables that configure PyTorch's CUDA allocator."""

from collections.abc import Mapping

# Some releases ignore the newer name, so the older one is always set.
VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_NEWER_VARIABLE = "PYTORCH_ALLOC_CONF"
_EXPANDABLE = "expandable_segments:True"


def _options(environment: Mapping[str, str]) -> list[str]:
    value = environment.get(VARIABLE) or environment.get(_NEWER_VARIABLE, "")
    return [option for option in value.replace(" ", "").split(",") if option]


def has_expandable_segments(environment: Mapping[str, str]) -> bool:
    return _EXPANDABLE in _options(environment)


def expandable_segments(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that turn expandable segments on and keep the user's other options."""
    others = [option for option in _options(environment) if not option.startswith("expandable_segments:")]
    names = [VARIABLE, _NEWER_VARIABLE] if _NEWER_VARIABLE in environment else [VARIABLE]
    return dict.fromkeys(names, ",".join([*others, _EXPANDABLE]))


def chooses_segments(environment: Mapping[str, str]) -> bool:
    """Whether the user has decided for or against expandable segments, or chosen an allocator that has none."""
    return any(option.startswith(("expandable_segments:", "backend:")) for option in _options(environment))
