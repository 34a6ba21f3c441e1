"""What a rank on a GPU would tell its guard. The figures are composed: none was recorded on a GPU.

It needs only tuneguard, so it also runs as a job's command in the operator's image.
"""

import os
import sys
import time
from pathlib import Path

from tuneguard.api.launch import Launch
from tuneguard.api.records import Activity, Answers, Card, Heartbeat, Memory, Progress, SliceShape
from tuneguard.api.status import InStepRecovery
from tuneguard.api.timeline import StepSample
from tuneguard.guard.mailbox import Mailbox
from tuneguard.guard.step_pipe import send_step

GIB = 2**30
CARD, STEPS = 80 * GIB, 100_000


def report_step(mailbox, step, now, floor=20 * GIB, resident=GIB, unused=GIB, retries=0, ooms=0, **heartbeat):
    shape = SliceShape(rows=1 + step % 2, length=4096)
    peak = floor + shape.tokens * 2**20
    beat = Heartbeat(
        **{"rank": 0, "pid": os.getpid(), "activity": Activity.TRAIN} | heartbeat,
        time=now,
        device="cuda",
        slice=shape,
        memory=Memory(
            allocated=floor,
            reserved=peak + unused,
            peak=peak,
            limit=CARD,
            allocator_retries=retries,
            device_used=peak + unused + GIB,
            device_total=CARD,
        ),
        card=Card(utilization=0.9, corrected_errors=3, uncorrected_errors=0, xid_errors=1, last_xid=13),
        progress=Progress(
            step=step,
            total_steps=STEPS,
            resumed_from_step=0,
            committed_step=0,
            tokens=step * 4096,
            padded_tokens=step * 4200,
            waiting_seconds=step / 100,
            step_seconds=step / 10,
            loss=1,
            eval_loss=2,
            answers=Answers(reward=0.5, length=90, cut_off=0.25, first_length=30),
            eval_reward=0.75,
        ),
        recoveries=[
            InStepRecovery(number=number, failed_at_step=1, cause="gpu_oom_capacity", remedy="reduceBatch", message="")
            for number in range(1, ooms + 1)
        ],
    )
    mailbox.post_heartbeat(beat)
    sample = StepSample(
        time=now,
        rank=beat.rank,
        step=step,
        total_steps=STEPS,
        device="cuda",
        floor=floor,
        peak=peak,
        limit=CARD,
        reserved=peak + unused,
        allocator_retries=retries,
        resident=resident,
        resident_peak=resident,
        slice=shape,
        slice_peak=peak,
    )
    send_step(mailbox.steps, sample)


def _misbehave(launch):
    """Leaks on the device and the host, fragments, and runs out three times. Then waits to be let go."""
    mailbox, step = Mailbox(launch.mailbox), 0
    while not mailbox.steps.exists():
        time.sleep(0.1)
    while not Path("may-end").exists():
        step += 1
        leaked = min(step, 24)
        figures = {"floor": (20 + leaked) * GIB, "resident": leaked * 2**23, "unused": 12 * GIB, "retries": step}
        report_step(mailbox, step, time.time(), **figures, ooms=3 * (step > 20), settings=launch.attempt.settings)
        time.sleep(0.25)


if __name__ == "__main__":
    launch = Launch.from_environment()
    if launch.attempt.number == 1:
        sys.exit(sys.argv[1])
    _misbehave(launch)
