"""The long run, which `make chaos` starts."""

import pytest

from chaos.control_faults import can_restart_api
from chaos.plan import Kind, random_plan
from chaos.run import Run


def test_every_job_ends_as_if_nothing_had_happened_or_fails_clearly(installed, tiny_model, pytestconfig):
    without = [] if can_restart_api(installed) else [Kind.RESTART_API]
    if without:
        print("The API server is not restarted, since this cluster is not hack/testcluster.")
    try:
        plan = random_plan(pytestconfig.getoption("seed"), pytestconfig.getoption("faults"), without)
    except ValueError as error:
        pytest.exit(f"FAULTS: {error}", returncode=2)
    Run(installed, tiny_model, plan).perform()
