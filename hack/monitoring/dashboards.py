"""The two dashboards. Every query drops the labels of pods, so that a line goes on through a relaunch."""

from grafana_foundation_sdk.builders import dashboard, table
from grafana_foundation_sdk.models.dashboard import (
    Dashboard,
    DashboardCursorSync,
    DashboardLinkType,
    DynamicConfigValue,
    Panel,
)
from grafana_foundation_sdk.models.table import Options as TableOptions

from monitoring.alerts import JOB
from monitoring.panels import Column, datasource_variable, graph, label_variable, listing, marks, number
from tuneguard.api.status import Phase

ALL_JOBS_UID, ONE_JOB_UID = "tuneguard-jobs", "tuneguard-job"
FORECAST_MINUTES = 10

_CHOSEN = 'namespace=~"$namespace"'
# An exact match: the name is never read as a pattern.
_THIS = 'namespace="$namespace", finetunejob="$finetunejob"'
_JOB_LINK = {
    "title": "Open this job",
    "url": f"/d/{ONE_JOB_UID}?var-namespace=${{__data.fields.Namespace:percentencode}}"
    "&var-finetunejob=${__data.fields.Job:percentencode}&${datasource:queryparam}&${__url_time_range}",
}


def _base(uid: str, title: str, description: str) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("Tuneguard").type(DashboardLinkType.DASHBOARDS).tags(["tuneguard"])
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["tuneguard"])
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .with_variable(datasource_variable())
    )


def _finish(board: dashboard.Dashboard) -> Dashboard:
    built = board.build()
    for index, panel in enumerate(built.panels or [], 1):
        panel.id_val = index
        # The SDK fills in a table's footer and an interval's settings, which Grafana's own types do not have here.
        if isinstance(panel, Panel) and isinstance(panel.options, TableOptions):
            panel.options.footer = None
    for variable in built.templating.list_val or []:
        variable.auto = variable.auto_min = variable.auto_count = None
    return built


def _alerts(matchers: str) -> table.Panel:
    return listing(
        "Firing alerts",
        "Those that Prometheus evaluates. Grafana's own are under Alerting.",
        {"alertname": "Alert", "namespace": "Namespace", "finetunejob": "Job"},
        f'max by (alertname, {JOB}) (ALERTS{{alertname=~"Tuneguard.+", alertstate="firing", {matchers}}})',
    ).no_value("None")


def _linked(panel: table.Panel) -> table.Panel:
    return panel.override_by_name("Job", [DynamicConfigValue("links", [_JOB_LINK])])


def all_jobs() -> Dashboard:
    def of(name: str) -> str:
        return f"tuneguard_{name}{{{_CHOSEN}}}"

    def most(expression: str) -> str:
        return f"max by ({JOB}) ({expression})"

    def in_either_memory(figure: str, test: str = "") -> str:
        return f"{of(f'memory_{figure}')}{test} or {of(f'container_memory_{figure}')}{test}"

    name = "{{namespace}}/{{finetunejob}}"
    peak = most(f"{of('memory_step_peak_bytes')} / {of('memory_limit_bytes')}")
    host = most(f"{of('container_memory_working_set_bytes')} / {of('container_memory_limit_bytes')}")
    drift = most(in_either_memory("drift_bytes_per_second", " > 0"))
    exhaustion = f"min by ({JOB}) ({in_either_memory('exhaustion_seconds')})"
    throughput = most(f"rate({of('tokens_total')}[$__rate_interval])")
    recoveries = f"sum by (cause, remedy) (max by ({JOB}, cause, remedy) ({of('job_recoveries')}))"

    board = _base(ALL_JOBS_UID, "Tuneguard / All jobs", "Every FineTuneJob: where it stands, and how near its limit.")
    namespaces = label_variable("namespace", "Namespace", "tuneguard_job_phase")
    board.with_variable(namespaces.multi(True).include_all(True).all_value(".+"))
    for phase in Phase:
        jobs = most(f'tuneguard_job_phase{{{_CHOSEN}, phase="{phase}"}}')
        # With no controller to ask, the answer is unknown rather than 0.
        board.with_panel(number(phase, "Jobs in this phase.", f"count({jobs}) or 0 * count(tuneguard_jobs)"))
    jobs_table = listing(
        "Jobs",
        "A job's name leads to its dashboard.",
        {"namespace": "Namespace", "finetunejob": "Job", "phase": "Phase"},
        f"max by ({JOB}, phase) ({of('job_phase')})",
        Column("Progress", most(f"{of('job_step')} / ({of('job_planned_steps')} > 0)"), "percentunit"),
        Column("Loss", most(of("loss"))),
        Column("Attempt", most(of("job_attempt"))),
        Column("OOMs", most(of("job_ooms"))),
        Column("Steps lost", most(of("job_lost_steps"))),
        Column("Goodput", most(of("job_goodput_ratio")), "percentunit"),
        Column("Peak of limit", peak, "percentunit"),
        Column("Runs out in", exhaustion, "s"),
    )
    for panel in (
        _linked(jobs_table),
        _linked(_alerts(_CHOSEN)),
        graph("Device memory", "The fullest rank's peak in a step, against its limit.", "percentunit", {name: peak}),
        graph("Host memory", "The fullest container's working set, against its limit.", "percentunit", {name: host}),
        graph("Leaks", "Jobs whose floor keeps rising, and how fast.", "binBps", {name: drift}).no_value("None"),
        graph("Throughput", "Tokens a second, without padding.", "short", {name: throughput}),
        graph(
            "Recoveries",
            "Failures that the jobs which exist have gone on from.",
            "none",
            {"{{cause}}: {{remedy}}": recoveries},
            width=24,
        ).no_value("None"),
    ):
        board.with_panel(panel)
    return _finish(board)


def _of(name: str) -> str:
    return f"tuneguard_{name}{{{_THIS}}}"


def _job(name: str) -> str:
    return f"max({_of(name)})"


def _rank(name: str) -> str:
    return f"max by (rank) ({_of(name)})"


def _node(name: str) -> str:
    return f"max by (node_rank) ({_of(name)})"


def _forecast(prefix: str, by: str) -> str:
    rise = f"({_of(f'{prefix}_drift_bytes_per_second')} > 0) * {FORECAST_MINUTES * 60}"
    return f"max by ({by}) ({_of(f'{prefix}_floor_bytes')} + {rise})"


def _summary(board: dashboard.Dashboard) -> None:
    for panel in (
        number("Phase", "Where the job stands.", f"max by (phase) ({_of('job_phase')})", label="phase"),
        number(
            "Progress",
            "Finished steps, of all.",
            f"{_job('job_step')} / ({_job('job_planned_steps')} > 0)",
            "percentunit",
        ),
        number(
            "Goodput", "The share of wall time spent on steps that were kept.", _job("job_goodput_ratio"), "percentunit"
        ),
        number("Attempt", "Launches of the ranks.", _job("job_attempt")),
        number("OOMs", "Those that ended an attempt or made a step run again.", _job("job_ooms")),
        number("Steps lost", "Finished steps that had to run again.", _job("job_lost_steps")),
        number(
            "Tokens cut",
            "What maxLength cuts from one pass over the data.",
            f"{_job('job_truncated_tokens')} or 0 * {_job('job_step')}",
            "short",
        ),
        _alerts(_THIS).span(20).height(4),
    ):
        board.with_panel(panel)


def _memory(board: dashboard.Dashboard) -> None:
    limit = {"limit, rank {{rank}}": _rank("memory_limit_bytes")}
    board.with_row(dashboard.Row("Memory"))
    for panel in (
        graph(
            "Allocated, reserved and limit",
            "Read between slices. On a CPU, reserved is the data segment, which only deviceMemoryLimit caps.",
            "bytes",
            {
                "allocated, rank {{rank}}": _rank("memory_allocated_bytes"),
                "reserved, rank {{rank}}": _rank("memory_reserved_bytes"),
            }
            | limit,
        ),
        graph(
            "Floor and forecast",
            "A floor that rises is a leak. A peak that jumps above a level floor is the data. "
            f"The forecast is the floor {FORECAST_MINUTES} minutes on, and is drawn only during a leak.",
            "bytes",
            {
                "floor, rank {{rank}}": _rank("memory_floor_bytes"),
                "peak, rank {{rank}}": _rank("memory_step_peak_bytes"),
                "forecast, rank {{rank}}": _forecast("memory", "rank"),
            }
            | limit,
        ),
        graph(
            "Host memory",
            "The trainer's container, less the page cache that the kernel would drop.",
            "bytes",
            {
                "working set, node {{node_rank}}": _node("container_memory_working_set_bytes"),
                "floor, node {{node_rank}}": _node("container_memory_floor_bytes"),
                "forecast, node {{node_rank}}": _forecast("container_memory", "node_rank"),
                "limit, node {{node_rank}}": _node("container_memory_limit_bytes"),
            },
        ),
        graph(
            "Time until memory runs out",
            "Drawn only during a leak that would use up the memory before the job ends.",
            "s",
            {
                "device, rank {{rank}}": f"min by (rank) ({_of('memory_exhaustion_seconds')})",
                "host, node {{node_rank}}": f"min by (node_rank) ({_of('container_memory_exhaustion_seconds')})",
            },
        ).no_value("No leak"),
    ):
        board.with_panel(panel)


def _data(board: dashboard.Dashboard) -> None:
    board.with_row(dashboard.Row("Data"))
    for title, description, unit, name in (
        ("Slice size", "Tokens in the slice that was running, with any padding.", "short", "slice_tokens"),
        ("Memory for each token", "The slope of a slice's peak against its tokens.", "bytes", "memory_per_token_bytes"),
    ):
        board.with_panel(graph(title, description, unit, {"rank {{rank}}": _rank(name)}))


def _gpu(board: dashboard.Dashboard) -> None:
    fragmented = f"max by (rank) ({_of('memory_fragmented_bytes')} / {_of('memory_limit_bytes')})"
    retries = f"60 * max by (rank) (rate({_of('allocator_retries_total')}[$__rate_interval]))"
    card = {
        "used, rank {{rank}}": _rank("device_memory_used_bytes"),
        "limit, rank {{rank}}": _rank("device_memory_capacity_bytes"),
    }
    errors = {
        "corrected, rank {{rank}}": _rank("device_ecc_corrected_errors_total"),
        "uncorrected, rank {{rank}}": _rank("device_ecc_uncorrected_errors_total"),
    }
    xids = {"errors, rank {{rank}}": _rank("device_xid_errors_total")}
    busy = {"rank {{rank}}": _rank("device_utilization_ratio")}
    board.with_row(dashboard.Row("GPU"))
    for title, description, unit, lines in (
        (
            "Reserved but unused",
            "At the peak, as a share of the limit. It is fragmentation from 10%, while the allocator retries.",
            "percentunit",
            {"rank {{rank}}": fragmented},
        ),
        ("Allocator retries", "Times a minute that it freed its cache.", "short", {"rank {{rank}}": retries}),
        ("The whole card", "In use by all processes, from NVML.", "bytes", card),
        ("Utilization", "The share of time in which a kernel ran. One that waits counts too.", "percentunit", busy),
        ("ECC errors", "Since the driver was loaded.", "none", errors),
        ("Xid errors", "Critical ones, in this attempt.", "none", xids),
    ):
        board.with_panel(graph(title, description, unit, lines, width=8).no_value("No GPU"))


def _training(board: dashboard.Dashboard) -> None:
    losses = {"training": _job("loss"), "evaluation": _job("eval_loss")}
    steps = {"finished": _job("step"), "committed": _job("committed_step")}
    board.with_row(dashboard.Row("Training"))
    board.with_panel(graph("Loss", "Of the last step, and of the last evaluation.", "none", losses))
    board.with_panel(graph("Steps", "A kill loses those since the last commit.", "none", steps))


def _answers(board: dashboard.Dashboard) -> None:
    rewards = {"training": _job("reward"), "evaluation": _job("eval_reward")}
    board.with_row(dashboard.Row("Answers (GRPO)"))
    for title, description, unit, lines in (
        ("Reward", "The mean of the last step, and of the last evaluation.", "none", rewards),
        (
            "Answer length",
            "The mean, in tokens. Answers that grow raise each step's peak, and a leak raises the floor.",
            "short",
            {"tokens": _job("answer_length_tokens")},
        ),
        (
            "Answers cut off",
            "The share that reached the limit on their length.",
            "percentunit",
            {"cut off": _job("answers_cut_off_ratio")},
        ),
    ):
        board.with_panel(graph(title, description, unit, lines, width=8).no_value("Only for grpo"))


def _speed(board: dashboard.Dashboard) -> None:
    tokens, padded, waiting = (
        f"max(rate({_of(name)}[$__rate_interval]))"
        for name in ("tokens_total", "padded_tokens_total", "waiting_seconds_total")
    )
    board.with_row(dashboard.Row("Speed"))
    for title, description, unit, lines in (
        ("Throughput", "Over all ranks, without padding.", "short", {"tokens a second": tokens}),
        (
            "Useful share",
            "The data's own tokens, of all that ran. The rest is padding.",
            "percentunit",
            {"useful": f"{tokens} / ({padded} > 0)"},
        ),
        ("Waiting", "The share of its time that the mean rank waits for others.", "percentunit", {"waiting": waiting}),
    ):
        board.with_panel(graph(title, description, unit, lines, width=8))


def one_job() -> Dashboard:
    ended = f"1000 * max by (cause, remedy) ({_of('job_failure_timestamp_seconds')})"
    # increase() would miss a series' first recovery, and a series begins with one.
    count = _of("in_step_recoveries_total")
    rose = f"max by (cause, remedy) ({count} > (last_over_time({count}[10m] offset $__interval) or 0 * {count}))"
    board = (
        _base(ONE_JOB_UID, "Tuneguard / One job", "A leak, fragmentation or a long row: one job's memory, told apart.")
        .with_variable(label_variable("namespace", "Namespace", "tuneguard_job_phase"))
        .with_variable(label_variable("finetunejob", "Job", 'tuneguard_job_phase{namespace="$namespace"}'))
        .annotation(marks("Failed attempts", "red", "An attempt ended", ended).use_value_for_time(True))
        .annotation(marks("Recoveries in a step", "orange", "Recovered with no relaunch", rose))
    )
    for section in (_summary, _memory, _training, _answers, _speed, _data, _gpu):
        section(board)
    return _finish(board)
