"""How much of a slice that ran out of memory the next slices may hold."""

from tuneguard.api.records import SliceShape
from tuneguard.api.spec import Remedy
from tuneguard.api.status import GPU_OOM
from tuneguard.recovery.case import Case

HALF = 1 / 2
# After a halving, this makes a sixteenth in two relaunches.
BOLDEST = 1 / 8
MARGIN = 0.9


def share_to_keep(case: Case, failed: SliceShape) -> float:
    """Half, unless the figures prove that half would fail too, or a halving has already cost a relaunch in vain."""
    share = HALF
    if not case.in_step and _reduced_in_vain(case):
        share = min(max(_proven_share(case, failed), BOLDEST), HALF)
    return min(share, _possible_share(case))


def _reduced_in_vain(case: Case) -> bool:
    before = case.previous
    if before is None or before.remedy is not Remedy.REDUCE_BATCH:
        return False
    return (case.attempts[-1].reached_step or 0) <= (before.reached_step or 0)


def _proven_share(case: Case, failed: SliceShape) -> float:
    """What has fitted. The tokens of shorter rows count for less, since attention may grow with the square."""
    fitted = case.verdict.heartbeat.largest_slice if case.verdict.heartbeat else None
    if failed.stage:  # which is not what `largest_slice` is of
        return HALF
    return fitted.tokens * min(fitted.length / failed.length, 1) / failed.tokens if fitted else 0


def _possible_share(case: Case) -> float:
    """An allocator fails at the first request too many, so its figures give only the least that the slice needed."""
    figures, heartbeat = case.verdict.figures, case.verdict.heartbeat
    before = heartbeat.memory if heartbeat else None
    if figures is None or figures.requested is None or before is None or before.limit is None:
        return 1
    if case.verdict.cause in GPU_OOM:
        room = before.limit - before.allocated
        needed = max((figures.allocated or 0) - before.allocated, 0) + figures.requested
    else:
        room, needed = before.limit - before.reserved, figures.requested
    return MARGIN * room / needed if 0 < room < needed else 1
