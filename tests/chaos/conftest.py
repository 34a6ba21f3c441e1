from cluster.conftest import installed, kubeconfig  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=1, help="decides which faults are thrown, at what, and in which order")
    parser.addoption("--faults", type=int, default=50, help="how many faults are thrown")
