"""What a built-in method's trainer works with, and how it cuts a step under the current settings."""

from dataclasses import dataclass

from tuneguard.api.records import Activity, Launch
from tuneguard.recovery.remedies import eval_token_budget
from tuneguard_trainer.data.loading import Data
from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.device_memory import DeviceMemory
from tuneguard_trainer.ranks import Ranks
from tuneguard_trainer.reporter import Reporter
from tuneguard_trainer.safeguards.bundle import Safeguards
from tuneguard_trainer.slicing import SliceLimits, slice_overhead


@dataclass(frozen=True)
class Stepping:
    launch: Launch
    data: Data
    schedule: Schedule
    ranks: Ranks
    reporter: Reporter
    memory: DeviceMemory
    safeguards: Safeguards
    model_fingerprint: str

    def limits(self, activity: Activity) -> SliceLimits:
        spec, settings = self.launch.job.spec, self.safeguards.retrier.settings
        budget = eval_token_budget(settings) if activity is Activity.EVAL else settings.token_budget
        sharded = spec.distributed.strategy != "ddp" and spec.ranks > 1
        return SliceLimits(settings.micro_batch_size, budget, slice_overhead(self.ranks.on_gpu, sharded))
