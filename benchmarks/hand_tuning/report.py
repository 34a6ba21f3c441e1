"""The results as Markdown, and as JSON."""

import statistics
from dataclasses import asdict
from typing import Any

from benchmarks.hand_tuning.contenders import RESTARTED, Entry, Race
from benchmarks.hand_tuning.processes import FINISHED, RAN_OUT, Outcome
from benchmarks.hand_tuning.step_time import StepTimes
from benchmarks.hand_tuning.workload import Workload

COLUMNS = [
    "contender",
    "settings",
    "ending",
    "wall s",
    "each run",
    "loop s",
    "padded tokens",
    "steps",
    "distance",
]


def race_markdown(race: Race) -> str:
    table = [COLUMNS, ["---"] * len(COLUMNS), *map(_cells, race.entries)]
    lost = "; ".join(f"{settings} {_fate(outcome)}" for settings, outcome in race.search.items())
    notes = [_speed(*race.entries), *([f"Other settings: {lost}."] if lost else [])]
    if any((entry.contender, entry.outcome.ending) == (RESTARTED, FINISHED) for entry in race.entries):
        notes.append("The whole batch fits, so nothing here had to recover: lower the memory limit.")
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    return f"{_heading(race.workload)}\n\n{lines}\n\n{' '.join(notes)}\n"


def step_times_markdown(times: StepTimes) -> str:
    low, high = times.interval
    ours, theirs, ratio = map(statistics.median, (times.tuneguard, times.plain, times.ratios))
    return (
        f"{_heading(times.workload)}\n\n"
        "| Tuneguard's median step | TRL's median step | median ratio | 95% interval | steps timed |\n"
        "| --- | --- | --- | --- | --- |\n"
        f"| {ours:.3f} s | {theirs:.3f} s | {ratio:.3f} | {low:.3f} to {high:.3f} | {len(times.plain)} |\n"
    )


def race_record(race: Race) -> dict[str, Any]:
    entries = [
        {"contender": entry.contender, "settings": entry.settings, "distance": entry.distance}
        | {"each_run": [each.wall_seconds for each in entry.outcomes]}
        | _figures(entry.outcome)
        for entry in race.entries
    ]
    search = {settings: _figures(outcome) for settings, outcome in race.search.items()}
    return _facts(race.workload) | {"contenders": entries, "other_settings": search}


def step_times_record(times: StepTimes) -> dict[str, Any]:
    return _facts(times.workload) | {
        "tuneguard_seconds": times.tuneguard,
        "trl_seconds": times.plain,
        "median_ratio": statistics.median(times.ratios),
        "interval": times.interval,
    }


def _facts(workload: Workload) -> dict[str, Any]:
    names = ("name", "steps", "batch_size", "tokens", "longest", "memory_limit", "is_resident")
    return {name: getattr(workload, name) for name in names}


def _figures(outcome: Outcome) -> dict[str, Any]:
    return {name: value for name, value in asdict(outcome).items() if name != "output"}


def _heading(workload: Workload) -> str:
    return (
        f"### {workload.name}\n\n{workload.steps} steps of {workload.batch_size} rows, {workload.tokens:,} tokens. "
        f"Median row {statistics.median(map(len, workload.rows)):,.0f}, longest {workload.longest:,}. "
        f"Memory limit: {workload.memory_limit or 'none'}{', on resident memory' * workload.is_resident}."
    )


def _cells(entry: Entry) -> list[str]:
    def shown(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    outcome = entry.outcome
    return [
        entry.contender,
        entry.settings or "-",
        outcome.ending,
        shown(outcome.wall_seconds, ".1f"),
        ", ".join(f"{each.wall_seconds:.0f}" for each in entry.outcomes),
        shown(outcome.loop_seconds, ".1f"),
        shown(outcome.padded_tokens, ","),
        str(outcome.step),
        shown(entry.distance, ".1e"),
    ]


def _speed(first: Entry, *others: Entry) -> str:
    ours = first.outcome
    if ours.ending != FINISHED:
        return "The first did not finish."
    ratios = "; ".join(
        f"{each.outcome.wall_seconds / ours.wall_seconds:.2f} times as fast as {each.contender}"
        for each in others
        if each.outcome.ending == FINISHED
    )
    rehearsal = f"It spent {ours.rehearsal_seconds:.1f} s in rehearsal"
    return f"The first is {ratios}. {rehearsal}. Recoveries: {sum(each.recoveries for each in first.outcomes)}."


def _fate(outcome: Outcome) -> str:
    if outcome.ending == RAN_OUT:
        return "ran out of memory"
    if outcome.ending == FINISHED:
        return f"took {outcome.wall_seconds:.1f} s"
    return f"had done {outcome.step} steps when it was stopped at {outcome.wall_seconds:.1f} s"
