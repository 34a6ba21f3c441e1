"""The faults that hit a job. Each waits for its moment, and returns the evidence that it has landed."""

import json

from chaos.plan import SAVE_STEPS
from support.cluster import JOBS


def running_container(pod, name):
    """Its id, or None."""
    status = pod.get("status", {})
    for each in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if each["name"] == name and "running" in each["state"]:
            return each["containerID"].partition("://")[2]
    return None


class JobFaults:
    def __init__(self, stage):
        self.stage, self.cluster, self.plan = stage, stage.cluster, stage.plan
        self.resumes = {}
        """For a job and an attempt, the steps that it may go on from."""

    def kill_guard(self, fault):
        def kill():
            guard = running_container(self._pod(fault), "guard")
            return guard and self.stage.on_node("send", guard, "SIGKILL")

        self.stage.wait(kill, fault.job, fault.attempt)
        return "its process is gone"

    def kill_rank(self, fault):
        self._kill(fault, self._at_gate(fault), resumes_from=self._committed(fault))
        return f"killed in step {self.plan.gate(fault).step + 1}"

    def kill_in_checkpoint(self, fault):
        rank, step = self._at_gate(fault), self.plan.gate(fault).step
        self._kill(fault, rank, resumes_from=step - SAVE_STEPS)
        written = self.stage.on_node("sizes", self._checkpoint(fault, step))
        (name,) = (path.partition(f"/checkpoint-{step}/")[2] for path in rank["writing"] if "/checkpoint-" in path)
        assert written[name] > 0, written
        assert "manifest.json" not in written
        return f"killed with checkpoint-{step}/{name} open after {written[name]:,} bytes, and no manifest"

    def corrupt(self, fault):
        """The rank is then killed, or nothing would ever read the checkpoint."""
        rank, step = self._at_gate(fault), self._committed(fault)
        name = self.stage.on_node("corrupt", self._checkpoint(fault, step), fault.way)
        self._kill(fault, rank, resumes_from=step - SAVE_STEPS)
        return f"damaged checkpoint-{step}/{name}, and killed the rank"

    def delete_pod(self, fault):
        step = self.plan.gate(fault).step
        if fault.way == "as it starts":
            self._trainer(fault)
        else:
            self._at_gate(fault)
        forced = ["--force", "--grace-period=0"] if fault.way == "by force" else []
        self.cluster.kubectl("delete", "pod", fault.pod, "--wait=false", *forced)
        earliest = {"as it trains": step, "by force": self._committed(fault), "as it starts": 0}[fault.way]
        self.resumes[fault.job, fault.attempt + 1] = range(earliest, step + 2)
        return self._going(fault)

    def evict(self, fault):
        self._at_gate(fault)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": fault.pod}}
        path = f"/api/v1/namespaces/{JOBS}/pods/{fault.pod}/eviction"
        self.cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
        step = self.plan.gate(fault).step
        self.resumes[fault.job, fault.attempt + 1] = range(step, step + 2)
        return self._going(fault)

    def fill_volume(self, fault):
        self._at_gate(fault)
        needed = sum(self.stage.on_node("sizes", self._checkpoint(fault, self._committed(fault))).values())
        free = self.stage.on_node("fill", self.stage.volume(fault.job), self.plan.random.randrange(needed // 2))
        assert free < needed
        self.open_gate(fault.job, fault.attempt)
        return f"{free:,} bytes are free, and a checkpoint takes {needed:,}"

    def open_gate(self, job, attempt):
        self.stage.on_node("touch", self.stage.gate_file(job, f"open-{attempt}"))

    def _committed(self, fault):
        return self.plan.gate(fault).checkpoint

    def _checkpoint(self, fault, step):
        return f"{self.stage.volume(fault.job)}/{fault.job.name}/checkpoints/attempt-{fault.attempt}/checkpoint-{step}"

    def _pod(self, fault):
        return json.loads(self.cluster.kubectl("get", "pod", fault.pod, "--ignore-not-found", "-o", "json") or "{}")

    def _trainer(self, fault):
        return self.stage.wait(lambda: running_container(self._pod(fault), "trainer"), fault.job, fault.attempt)

    def _at_gate(self, fault):
        """What the fault's rank says of itself, once the attempt is held."""
        in_save = self.plan.gate(fault).saving_rank is not None
        ranks = [fault.rank, *([] if in_save else range(fault.job.ranks))]
        paths = [self.stage.gate_file(fault.job, f"held-{fault.attempt}-{rank}") for rank in ranks]
        return self.stage.wait(lambda: self.stage.on_node("read_when_written", paths, 15), fault.job, fault.attempt)[0]

    def _kill(self, fault, rank, resumes_from):
        assert self.stage.on_node("send", self._trainer(fault), "SIGKILL", rank["pid"]) == 1
        self.open_gate(fault.job, fault.attempt)  # its peers run on into the next collective
        self.resumes[fault.job, fault.attempt + 1] = [resumes_from]

    def _going(self, fault):
        pod = self._pod(fault)
        assert not pod or "deletionTimestamp" in pod["metadata"]
        return "the pod is terminating" if pod else "the pod is gone"
