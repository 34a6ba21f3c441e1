"""Keeps a job's slices as large as its memory allows: from the cost model at first, and then from measured peaks."""

import logging
from dataclasses import replace

from transformers import TrainerCallback, TrainerState

from tuneguard.api.spec import Remedy
from tuneguard.api.status import Settings
from tuneguard.recovery.start import most_tokens
from tuneguard_trainer.engine.engine import Engine
from tuneguard_trainer.engine.slicing import budgets
from tuneguard_trainer.engine.slicing.budgets import WORTH_RAISING, Budgets, Corrector, Measurement
from tuneguard_trainer.engine.slicing.costs import ALLOCATOR_SHARE, MemoryCost
from tuneguard_trainer.runtime.device_memory import Lap
from tuneguard_trainer.runtime.host_memory import HostMemory

log = logging.getLogger("tuneguard")

QUIET_STEPS, BACKOFF = 10, 4
"""A budget may rise after so many steps in which nothing ran out, and waits longer each time that it falls again."""
_LOWERING = {Remedy.REDUCE_BATCH, Remedy.ACTIVATION_CHECKPOINTING, Remedy.TRUNCATE}


class Sizer(TrainerCallback):
    """Every rank has one, and they agree on the least that any of them can hold."""

    def __init__(self, engine: Engine, cost: MemoryCost | None, host_share: int) -> None:
        """`host_share` is the rank's limit on a CPU that has no deviceMemoryLimit."""
        context = self._context = engine.context
        self._retrier, self._meter, self.cost, self._host_share = engine.retrier, engine.meter, cost, host_share
        self._engine, self._saver = engine, engine.saver
        engine.generation_cost = cost.generation if cost else None
        if cost and cost.needs_thrifty_malloc:
            HostMemory().stop_hoarding()
            log.info("Memory is short, so malloc returns each freed tensor at once, which is slower")
        self._corrector = Corrector(cost)
        falls = {it.reached_step or 0 for it in context.launch.job.status.attempts if _LOWERING & set(it.remedies)}
        self._patience, self._quiet, self._has_risen = QUIET_STEPS * BACKOFF ** max(len(falls) - 1, 0), 0, False
        self._is_lowered, self._recoveries, self._steps = bool(falls), 0, 0

        given = self._retrier.settings
        first = budgets.planned(context.spec, given, cost)
        if self._is_lowered:
            lowered = budgets.budgets_of(given)
            least = {kind: min(most, lowered.get(kind, most)) for kind, most in budgets.budgets_of(first).items()}
            first = budgets.with_budgets(first, least)
        self._retrier.resize(first)
        log.info("%s", _told(first))

    def before_rehearsal(self) -> Lap:
        self._meter.take_fullest()
        return self._fit_to_free_memory()

    def _fit_to_free_memory(self) -> Lap:
        """The optimizer's state, or a stand-in for it, must be in place."""
        rest, current = self._meter.at_rest(), budgets.budgets_of(self._retrier.settings)
        self._correct(self._corrector.before_slices(current, self._free(rest)), "Less memory is free than was planned")
        if planned := self.cost and self.cost.generation:
            free = min(self._context.ranks.gather(self._free(rest))) * (1 - ALLOCATOR_SHARE)
            self._engine.generation_cost = replace(planned, room=min(planned.room, free))
        return rest

    def after_rehearsal(self, rest: Lap, is_complete: bool) -> None:
        """Only CUDA counts every byte. On a CPU a peak misses the pages that were reserved and never written."""
        settings, context = self._retrier.settings, self._context
        was_lowered = self._is_lowered or bool(context.reporter.heartbeat.recoveries)
        may_raise = is_complete and context.ranks.on_gpu and not was_lowered
        current = budgets.budgets_of(settings)
        corrected = self._corrector.after_rehearsal(current, self._measured(), self._free(rest), may_raise)
        self._correct(corrected, "After the rehearsal")

    def _correct(self, corrected: Budgets, occasion: str) -> None:
        """Only a remedy lowers the spec's own tokenBudget."""
        settings = self._retrier.settings
        if self._context.spec.training.token_budget:
            corrected = corrected | {bool(settings.activation_checkpointing): settings.token_budget}
        self._adopt(self._agreed(corrected), occasion)

    def on_step_begin(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        reporter = self._context.reporter
        if len(reporter.heartbeat.recoveries) > self._recoveries:
            self._patience *= BACKOFF if self._has_risen else 1
            self._recoveries, self._quiet, self._has_risen = len(reporter.heartbeat.recoveries), 0, False
            self._meter.take_fullest()
        self._quiet, self._steps = self._quiet + 1, self._steps + 1
        if self._steps == 2 and not self._context.spec.recovery.rehearse:
            self._fit_to_free_memory()
        # Should the larger slices not fit after all, that must cost no step.
        is_safe = self._retrier.can_repeat_a_step or self._saver.has_saved(state.global_step)
        if self._quiet > self._patience and is_safe:
            self._quiet = 1
            self._rise()

    def _rise(self) -> None:
        current, most = budgets.budgets_of(self._retrier.settings), self._most()
        if all(budget >= most[kind] for kind, budget in current.items()):
            return
        rest = self._meter.at_rest()
        fitting = self._agreed(self._corrector.after_steps(current, self._measured(), self._free(rest)))
        risen = {
            kind: fitting[kind]
            for kind, budget in current.items()
            if budget < most[kind] and fitting[kind] >= min(WORTH_RAISING * budget + 1, most[kind])
        }
        self._has_risen |= bool(risen)
        self._adopt(risen, "There is room for more")

    def _most(self) -> Budgets:
        """Beyond these, a budget would change nothing, or no remedy could take a rise back."""
        settings = self._retrier.settings
        spec = self._context.spec
        ceiling = most_tokens(spec, settings.micro_batch_size)
        largest = self.cost.largest if self.cost else ceiling
        most = min(ceiling, largest) if spec.recovery.allows(Remedy.REDUCE_BATCH) else 0
        return {False: largest} | {bool(settings.activation_checkpointing): most}

    def _agreed(self, own: Budgets) -> Budgets:
        """The least of any rank. A budget that rises goes no higher than is of use."""
        current, most = budgets.budgets_of(self._retrier.settings), self._most()
        everyones = self._context.ranks.gather(own)
        return {kind: min(max(most[kind], current[kind]), *(each[kind] for each in everyones)) for kind in own}

    def _adopt(self, changed: Budgets, occasion: str) -> None:
        if (settings := budgets.with_budgets(self._retrier.settings, changed)) != self._retrier.settings:
            self._retrier.resize(settings)
            log.info("%s. %s", occasion, _told(settings))

    def _measured(self) -> list[Measurement]:
        always = bool(self._retrier.settings.activation_checkpointing)
        return [
            Measurement(shape.tokens, always if shape.recomputes is None else shape.recomputes, growth)
            for shape, growth in self._meter.take_fullest()
        ]

    def _free(self, rest: Lap) -> int:
        """On a GPU, the allocator's margin is a share of what is in use too."""
        used = rest.used / (1 - ALLOCATOR_SHARE) if self._context.ranks.on_gpu else rest.used
        return (rest.limit or self._host_share) - int(used)


def _told(settings: Settings) -> str:
    told = f"A slice holds at most {settings.token_budget:,} tokens"
    if settings.recompute_above is not None:
        return f"{told}, and recomputes its activations only above {settings.recompute_above:,}."
    return f"{told}, and {'recomputes' if settings.activation_checkpointing else 'keeps'} its activations."
