"""What the chart tells the controller."""

import os
from typing import Self

from tuneguard.api.base import Record
from tuneguard.api.spec import EnvVar, KubernetesObject


class Config(Record):
    trainer_image: str
    guard_image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[KubernetesObject] = []
    trainer_env: list[EnvVar] = []
    guard_resources: KubernetesObject = {}
    pod_security_context: KubernetesObject = {}
    namespaces: list[str] = []
    """Empty for all."""
    guard_readers: list[KubernetesObject] | None = None
    """Who may reach a guard, as the peers of a NetworkPolicy. Absent: jobs get no policy."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ["TUNEGUARD_CONFIG"])
