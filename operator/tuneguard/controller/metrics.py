"""The controller's Prometheus metrics. docs/monitoring.md lists them."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from pydantic import ValidationError

from tuneguard.api.spec import KubernetesObject, Remedy
from tuneguard.api.status import Cause, Phase, Status
from tuneguard.controller.cache import Cache, Key
from tuneguard.controller.job_metrics import FAMILIES, figures

JOB_PREFIX = "tuneguard_job_"


def _samples(key: Key, job: KubernetesObject) -> list[Sample]:
    try:
        status = Status.model_validate(job["status"])
    except ValidationError:
        return []  # the reconciler logs it, and one job must not fail the scrape of all
    identity = {"namespace": key[0], "finetunejob": key[1]}
    return [Sample(JOB_PREFIX + family, identity | labels, value) for family, value, labels in figures(status)]


class Metrics(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._known: dict[Key, tuple[KubernetesObject, list[Sample]]] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._recoveries = Counter(
            "tuneguard_recoveries", "Failures that a job went on from.", ["cause", "remedy"], registry=self.registry
        )

    def count_recovery(self, cause: Cause, remedy: Remedy | None) -> None:
        self._recoveries.labels(cause, remedy or "none").inc()

    def collect(self) -> Iterator[Metric]:
        jobs = self._cache.jobs.copy()  # this runs in the server's thread
        counts = collections.Counter(job["status"].get("phase", Phase.PENDING) for job in jobs.values())
        phases = GaugeMetricFamily("tuneguard_jobs", "Jobs in each phase.", labels=["phase"])
        for phase in Phase:
            phases.add_metric([phase], counts[phase])
        yield phases
        yield from self._of_each(jobs)

    def _of_each(self, jobs: dict[Key, KubernetesObject]) -> Iterator[Metric]:
        # The cache replaces a job that has changed, so only those are parsed again.
        before = self._known
        self._known = known = {
            key: before[key] if key in before and before[key][0] is job else (job, _samples(key, job))
            for key, job in jobs.items()
        }
        families = {JOB_PREFIX + name: GaugeMetricFamily(JOB_PREFIX + name, text) for name, text in FAMILIES.items()}
        for _, samples in known.values():
            for sample in samples:
                families[sample.name].samples.append(sample)
        yield from families.values()
