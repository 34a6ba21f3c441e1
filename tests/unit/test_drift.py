"""What the guard makes of floors: those of real runs in tests/traces, and made-up ones for the edges."""

import random
from statistics import median

import pytest

from support import traces
from tuneguard.api.records import SliceShape
from tuneguard.api.timeline import ContainerSample, StepSample
from tuneguard.recovery.outlook import Outlook

MIB, GIB = 2**20, 2**30
# A stretch of these need not show the rate of what follows it, so a single forecast may be far off.
IRREGULAR = ("device-uneven", "device-every-fifth-step")


def named(path):
    return path.name.removesuffix(".jsonl.gz")


def test_there_are_traces_enough():
    assert (len(traces.recorded("healthy")) >= 20, len(traces.recorded("leaking")) >= 8) == (True, True)


@pytest.mark.parametrize("path", traces.recorded("healthy"), ids=named)
def test_a_healthy_run_raises_no_alarm_however_little_room_it_has(path):
    trace = traces.Trace.read(path)
    assert trace.facts["scrapes"] > trace.facts["alarms"] == 0
    needed = sum(max(each.resident_peak for each in trace.steps if each.rank == rank) for rank in trace.ranks)
    for limit in (1.02 * needed, 1.1 * needed, 1.5 * needed, 4 * needed):
        assert [sample.step for sample, outlook in trace.replay(int(limit)) if traces.drifts(outlook)] == []


@pytest.mark.parametrize("path", traces.recorded("leaking"), ids=named)
def test_a_planted_leak_is_flagged_early_forecast_well_and_restarted_in_time(path):
    trace = traces.Trace.read(path)
    began, ran_out, last = trace.facts["beganAtStep"], trace.facts["ranOutAtStep"], trace.steps[-1]
    forecasts, restart = [], None
    for sample, outlook in trace.replay(trace.host_limit, trace.beside_ranks):
        if drifts := traces.drifts(outlook):
            forecasts.append((sample, min(drifts, key=lambda drift: drift.steps_left)))
        if outlook.advice(sample.rank).restart:
            restart = sample.step
            break

    (flagged, _), lasted = forecasts[0], ran_out - began
    early = [(sample, drift) for sample, drift in forecasts if sample.step <= began + lasted / 2]
    in_steps = [abs(drift.steps_left / (ran_out - sample.step) - 1) for sample, drift in early]
    # The step that ran out left no sample. Its time is taken to be the mean. Seconds are only reported.
    ended = last.time + (ran_out - last.step) * (last.time - trace.steps[0].time) / (last.step - 1)
    in_seconds = median(abs(drift.seconds_left / (ended - sample.time) - 1) for sample, drift in early)
    figures = [(flagged.step - began) / lasted, median(in_steps), max(in_steps), in_seconds]
    print(f"| {named(path)} | {lasted} | {' | '.join(f'{each:.0%}' for each in figures)} |")
    assert began < flagged.step < began + lasted / 2
    assert (median if named(path) in IRREGULAR else max)(in_steps) <= 0.2
    assert restart is not None
    assert began + lasted / 2 < restart <= ran_out - 2


def step(number, floor, rank=0, swing=GIB, **more):
    facts = {"total_steps": 10**6, "device": "cuda", "limit": 10 * GIB, "resident": GIB, "resident_peak": GIB} | more
    return StepSample(time=2.0 * number, rank=rank, step=number, floor=int(floor), peak=int(floor + swing), **facts)


def follow(sample, steps=3000, host_limit=64 * GIB, beside=lambda _: 0):
    outlook = Outlook(range(1))
    for number in range(1, steps + 1):
        outlook.add_step(sample(number), beside(number), host_limit)
        yield number, outlook


@pytest.mark.parametrize("lasts", [14, 200, 2500])
@pytest.mark.parametrize("since", [0, 700])
def test_a_leak_fast_or_slow_is_flagged_then_committed_then_restarted(lasts, since):
    rng, per_step, first = random.Random(0), 7 * GIB / lasts, {}

    def sample(number):
        return step(number, 2 * GIB + max(number - since, 0) * per_step + rng.uniform(0, min(per_step / 20, MIB)))

    for number, outlook in follow(sample, since + lasts):
        advice = outlook.advice(0)
        for name in ("leak", "commits", "restart"):
            if getattr(advice, name):
                first.setdefault(name, (number - since) / lasts)
        if drift := outlook.ranks[0].device.drift:
            assert drift.seconds_left == pytest.approx(2 * (since + lasts - number), rel=0.2, abs=1)
    assert 0 < first["leak"] < 0.5 <= first["commits"] < first["restart"] < 0.9
    assert (advice.commits, advice.leak.on_host) == (1, False)
    assert advice.leak.bytes_per_step == pytest.approx(per_step, rel=0.05)


@pytest.mark.parametrize(
    "floor",
    [
        lambda step: 5 * GIB - 3 * GIB * 0.7**step,
        lambda step: 2 * GIB + 3 * GIB * (step > 100),
        lambda step: 2 * GIB + 3 * GIB * (step % 7 == 0),
        lambda step: 2 * GIB + 100_000 * step,
        lambda step: 9 * GIB + 1000 * step,
        lambda step: 2 * GIB + random.Random(step).uniform(0, GIB / 2),
    ],
    ids=["warm-up", "a cache", "leftovers", "harmless", "a creep at the limit", "noise"],
)
def test_what_is_not_a_leak_raises_no_alarm(floor):
    assert not any(traces.drifts(outlook) for _, outlook in follow(lambda number: step(number, floor(number))))


def test_a_job_that_ends_before_its_leak_matters_is_left_alone():
    *_, (_, outlook) = follow(lambda number: step(number, 2 * GIB + number * 7 * GIB / 100, total_steps=90), 89)
    advice = outlook.advice(0)
    assert (advice.leak is not None, advice.commits, advice.restart) == (True, 0, False)


def test_a_leak_beside_the_ranks_is_the_hosts():
    *_, (_, outlook) = follow(lambda number: step(number, GIB), 80, 8 * GIB, lambda number: number * 7 * GIB // 100)
    advice = outlook.advice(0)
    assert (advice.leak.on_host, advice.restart, outlook.ranks[0].device.drift) == (True, True, None)


def test_long_rows_show_in_the_peak_and_not_in_the_floor():
    def sample(number):
        shape = SliceShape(rows=1, length=40 * number)
        swing = GIB // 4 + shape.tokens * 800_000
        return step(number, 2 * GIB, swing=swing, slice=shape, slice_peak=2 * GIB + swing)

    *_, (_, outlook) = follow(sample, 200)
    assert (outlook.ranks[0].bytes_per_token, traces.drifts(outlook)) == (pytest.approx(800_000), [])


def test_the_peak_of_a_slice_that_failed_does_not_shorten_the_forecast():
    def sample(number):
        floor = 2 * GIB + number * 7 * GIB // 100
        return step(number, floor, swing=7 * GIB if number <= 2 else GIB, recoveries=int(number >= 2))

    *_, (_, outlook) = follow(sample, 40)
    assert outlook.ranks[0].device.drift.steps_left == pytest.approx(60, abs=1)


@pytest.mark.parametrize(
    ("unallocated", "retrying", "commits"), [(2 * GIB, True, 2), (2 * GIB, False, 0), (GIB // 4, True, 0)]
)
def test_fragmentation_takes_retries_too_and_is_insured_every_ten_minutes(unallocated, retrying, commits):
    def sample(number):
        return step(number, 2 * GIB, swing=5 * GIB, reserved=7 * GIB + unallocated, allocator_retries=number * retrying)

    *_, (_, outlook) = follow(sample, 400)
    assert outlook.ranks[0].fragmented == unallocated
    assert outlook.advice(0).to_dict() == {"restart": False, "commits": commits}


def test_the_cache_that_a_long_row_leaves_is_not_fragmentation():
    def sample(number):
        return step(number, 2 * GIB, swing=7 * GIB if number == 5 else GIB, reserved=(9 if number >= 5 else 3) * GIB)

    *_, (_, outlook) = follow(sample, 30)
    assert outlook.ranks[0].fragmented == 0


@pytest.mark.parametrize("per_second", [0, 4 * MIB])
def test_a_script_without_steps_is_followed_by_the_clock_once_it_has_had_time_to_load(per_second):
    outlook, flagged = Outlook(range(1)), []
    for second in range(1, 900):
        used = min(second, 240) * 8 * MIB + second * per_second
        outlook.add_stepless(ContainerSample(time=second, floor=used, peak=used), 8 * GIB)
        flagged += [second] if outlook.host.drift else []
    assert bool(flagged) == bool(per_second)
    if per_second:
        assert outlook.host.drift.bytes_per_second == pytest.approx(per_second, rel=0.02)
        assert outlook.host.drift.seconds_left == pytest.approx((8 * GIB - used) / per_second, rel=0.1)
