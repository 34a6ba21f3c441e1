"""Trains a job with the real trainer, and reads its peak from meter.c. Nothing of the planner is involved."""

import ctypes
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tuneguard.api.job import FineTuneJob
from tuneguard.api.records import Activity, Launch
from tuneguard.api.script_environment import rank_variables
from tuneguard.api.status import Attempt, Status
from tuneguard.guard.mailbox import Mailbox
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.models.loading import load_model
from tuneguard_trainer.runtime.heartbeat import Reporter
from tuneguard_trainer.worker import job as trainer


def _counter(name: str) -> ctypes.c_size_t:
    return ctypes.c_size_t.in_dll(ctypes.CDLL(None), name)


class _Metering(Reporter):
    """Takes the peak from the first slice up to the first save."""

    peak = 0
    _running = False

    def begin(self, activity: Activity, *args: Any, **options: Any) -> None:
        if activity in (Activity.TRAIN, Activity.REFERENCE) and not self._running:
            self._running, _counter("meter_peak").value = True, _counter("meter_live").value
        if activity is Activity.SAVE and not self.peak:
            self.peak = _counter("meter_peak").value
        super().begin(activity, *args, **options)


def _load_into_memory(*args: Any) -> Any:
    """A CPU leaves weights in their mapped file, where no allocator sees them. A GPU would hold a copy."""
    model = load_model(*args)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.clone()
    return model


def peak_of_rank(job: FineTuneJob, folder: Path, port: int, rank: int) -> int:
    job.metadata.uid = "benchmark"
    job.status = Status(attempt=1, attempts=[Attempt(number=1, settings=first_settings(job.spec))])
    mailbox = folder / "mailbox"
    mailbox.mkdir(exist_ok=True)
    launch = Launch(
        job=job,
        node=0,
        leader_host="127.0.0.1",
        leader_port=port,
        inputs=folder,
        output=folder / "out",
        mailbox=mailbox,
    )
    os.environ.update(rank_variables(launch, rank))
    before, reporter = _counter("meter_live").value, _Metering(Mailbox(mailbox), rank)
    with patch.object(trainer, "load_model", _load_into_memory):
        trainer.run(launch, reporter)
    return reporter.peak - before
