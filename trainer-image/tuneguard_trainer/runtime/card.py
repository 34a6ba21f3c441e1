"""Asks NVML about a rank's GPU. The guard has no GPU, so it learns of the card from the heartbeat."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml
import torch

from tuneguard.api.records import Card

READ_SECONDS = 1
"""NVML's own utilization covers up to a second, and each call takes the driver's lock."""


def nvml_handle(device: torch.device) -> Any:
    """None where NVML does not answer for the card, as on a MIG instance or without the driver's library."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        return None
    return handle


class CardWatch:
    def __init__(self, handle: Any) -> None:
        self._handle, self._card, self._read_at = handle, Card(), -float("inf")
        self._events = _if_supported(self._listen)
        if self._events is not None:
            self._card.xid_errors = 0

    def _listen(self) -> Any:
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def read(self) -> Card:
        """An Xid is looked for each time, since the heartbeat that follows one may be the rank's last."""
        card, now = self._card, time.monotonic()
        with suppress(pynvml.NVMLError):  # as it does once no event is left
            while self._events is not None:
                card.last_xid = int(pynvml.nvmlEventSetWait_v2(self._events, 0).eventData)
                card.xid_errors = (card.xid_errors or 0) + 1
        if now - self._read_at >= READ_SECONDS:
            self._read_at = now
            card.utilization = _if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100)
            card.corrected_errors = self._errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)
            card.uncorrected_errors = self._errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        return card

    def _errors(self, kind: int) -> Any:
        return _if_supported(lambda: pynvml.nvmlDeviceGetTotalEccErrors(self._handle, kind, pynvml.NVML_VOLATILE_ECC))


def _if_supported(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except pynvml.NVMLError:
        return None
