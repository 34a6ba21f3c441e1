"""A job's pods are read by name where that finds the same as a list, whose cost grows with the namespace."""

import asyncio

import pytest

from support.evidence import Story, failed
from support.pods import CONFIG
from tuneguard.controller.live_pods import MAX_READS_BY_NAME, live_pods
from tuneguard.controller.names import QUEUE_LABEL, UID_LABEL
from tuneguard.controller.pod_view import Pod
from tuneguard.controller.pods import pod


class Namespace:
    def __init__(self):
        self.pods, self.lists = {}, 0

    def add(self, job, node=0, uid=None, **metadata):
        body = pod(job, node, CONFIG)
        name = body["metadata"]["name"]
        body["metadata"] |= {"namespace": "default", "uid": uid or name} | metadata
        self.pods[name] = body
        return body

    async def get(self, namespace, plural, name):
        return self.pods.get(name)

    async def select(self, namespace, plural, selector):
        self.lists += 1
        label, value = selector.split("=")
        return [body for body in self.pods.values() if body["metadata"]["labels"].get(label) == value]

    def read(self, job, *remembered):
        pods = asyncio.run(live_pods(self, job, list(map(Pod.read, remembered))))
        return {each.metadata.uid: "gone" if each.gone else "live" for each in pods}


@pytest.mark.parametrize(("nodes", "lists"), [(3, 0), (MAX_READS_BY_NAME + 1, 1)])
def test_the_pods_of_this_attempt_and_the_remembered_ones_are_read(nodes, lists):
    story, namespace = Story(distributed={"nodes": nodes}), Namespace()
    staying, deleted = namespace.add(story.job, 0), namespace.add(story.job, 1)
    del namespace.pods["job-1-1"]
    story.end(failed(killed=True, device="cpu"))
    replaced = namespace.add(story.job, 0, uid="replaced")
    namespace.add(story.job, 0)
    namespace.add(story.job, 2)

    found = namespace.read(story.job, staying, deleted, replaced)
    assert found == {"job-1-0": "live", "job-1-1": "gone", "replaced": "gone", "job-2-0": "live", "job-2-2": "live"}
    assert namespace.lists == lists


def test_a_pod_that_only_has_the_name_is_not_the_jobs():
    story, namespace = Story(distributed={"nodes": 2}), Namespace()
    namespace.add(story.job, 0)["metadata"]["labels"][UID_LABEL] = "an earlier job"
    del namespace.add(story.job, 1)["metadata"]["labels"]
    assert namespace.read(story.job) == {}


def test_a_queued_job_finds_its_group_before_the_watch_has_shown_it():
    story, namespace = Story(), Namespace()
    story.job.metadata.labels = {QUEUE_LABEL: "team"}
    namespace.add(story.job)
    story.end(failed(killed=True, device="cpu"))
    assert namespace.read(story.job) == {"job-1-0": "live"}
