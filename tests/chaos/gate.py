"""Runs in the ranks, as part of the model's own code. It holds each attempt where its fault is to land."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import torch

# More than the trainer's arguments take, so that it is the weights, the optimizer or the random state that is cut.
HALT_BYTES = 8192


class Keeper:
    def __init__(self, attempt, step, saving_rank):
        launch = json.loads(os.environ["TUNEGUARD_LAUNCH"])
        self.step, self.saving_rank, self.rank = step, saving_rank, int(os.environ.get("RANK", 0))
        self.heartbeat = Path(launch["mailbox"], f"rank-{self.rank}.json")
        folder = Path(os.environ["CHAOS_FOLDER"])
        self.held, self.opened = folder / f"held-{attempt}-{self.rank}", folder / f"open-{attempt}"
        self.listening = False

    def is_due(self, activity):
        heartbeat = json.loads(self.heartbeat.read_text())
        now = heartbeat["activity"] == activity and not heartbeat["rehearsing"]
        return now and heartbeat["progress"]["step"] >= self.step

    def hold(self):
        writing = [file.path for file in psutil.Process().open_files() if file.mode != "r"]
        self.held.write_text(json.dumps({"pid": os.getpid(), "writing": writing}) + "\n")
        while not self.opened.exists():
            time.sleep(0.2)

    def before_slice(self, *_):
        # A rank that is told to stop opens the gate for all, since they can only commit together.
        if not self.listening and callable(handler := signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, lambda *args: (handler(*args), self.opened.touch()))
            self.listening = True
        if self.saving_rank is None and self.is_due("train"):
            self.hold()

    def interrupting(self, save):
        def interrupted(value, target, *args, **options):
            if self.rank != self.saving_rank or not self.is_due("save"):
                return save(value, target, *args, **options)
            if hasattr(target, "write"):
                return save(value, Halting(target, self.hold), *args, **options)
            with Path(target).open("wb") as file:
                return save(value, Halting(file, self.hold), *args, **options)

        return interrupted


class Halting:
    """A file that stops partway."""

    def __init__(self, file, hold):
        self.file, self.hold, self.flush, self.size = file, hold, file.flush, 0

    def write(self, data):
        written = self.file.write(data)
        self.size += memoryview(data).nbytes
        if self.size >= HALT_BYTES:
            self.flush()
            self.hold()
        return written


def install(model, attempt):
    for gate in json.loads(os.environ["CHAOS_GATES"])[attempt - 1 : attempt]:
        keeper = Keeper(attempt, **gate)
        model.model.embed_tokens.register_forward_pre_hook(keeper.before_slice)
        torch.save = keeper.interrupting(torch.save)
