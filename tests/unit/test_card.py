"""What a rank makes of NVML's answers. The real NVML is asked in tests/gpu."""

from types import SimpleNamespace

import pynvml
import pytest

from tuneguard.api.records import Card
from tuneguard_trainer.runtime.card import CardWatch


def refusing(code):
    def refuse(*_):
        raise pynvml.NVMLError(code)

    return refuse


@pytest.fixture
def xids(monkeypatch):
    waiting = []
    answers = {
        "nvmlEventSetCreate": object,
        "nvmlDeviceRegisterEvents": lambda *_: None,
        "nvmlEventSetWait_v2": lambda *_: (
            SimpleNamespace(eventData=waiting.pop(0)) if waiting else refusing(pynvml.NVML_ERROR_TIMEOUT)()
        ),
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=87),
        "nvmlDeviceGetTotalEccErrors": lambda _, kind, __: 5 if kind == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED else 1,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    return waiting


def test_an_xid_is_in_the_very_next_reading(xids):
    watch = CardWatch("handle")
    assert watch.read() == Card(utilization=0.87, corrected_errors=5, uncorrected_errors=1, xid_errors=0)
    xids += [13, 79]
    assert (watch.read().xid_errors, watch.read().last_xid) == (2, 79)


def test_what_a_card_does_not_keep_is_absent_and_not_zero(xids, monkeypatch):
    for name in ("nvmlDeviceRegisterEvents", "nvmlDeviceGetTotalEccErrors"):
        monkeypatch.setattr(pynvml, name, refusing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert CardWatch("handle").read() == Card(utilization=0.87)
