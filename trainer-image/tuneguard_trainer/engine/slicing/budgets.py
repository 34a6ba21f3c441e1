"""The two budgets of a job's slices: the most tokens in any, and the most in one that keeps its activations."""

from dataclasses import dataclass, field

from tuneguard.api.spec import Spec
from tuneguard.api.status import Settings
from tuneguard.recovery.start import chooses_recomputation, most_tokens
from tuneguard_trainer.engine.slicing.costs import ALLOCATOR_SHARE, IN_PROPORTION, MemoryCost, MemoryCurve

Budgets = dict[bool, int]
"""The tokens that fit in a slice that recomputes (True), and in one that does not (False)."""

WORTH_RAISING, BOLDEST_RISE, LEAST_SCALE = 1.25, 4, 0.5


def planned(spec: Spec, settings: Settings, cost: MemoryCost | None) -> Settings:
    """`settings` with the budgets that the cost model gives. The spec's own tokenBudget stands."""
    most = most_tokens(spec, settings.micro_batch_size)
    if cost is None:
        return settings.model_copy(update={"token_budget": most, "recompute_above": None})
    fitting = cost.budget(bool(settings.activation_checkpointing))
    budget = most if spec.training.token_budget or fitting >= cost.largest else max(min(fitting, most), 1)
    above = cost.budget(recomputes=False) if chooses_recomputation(spec) else None
    return settings.model_copy(update={"token_budget": budget, "recompute_above": above})


def budgets_of(settings: Settings) -> Budgets:
    keeping = {} if settings.recompute_above is None else {False: settings.recompute_above}
    return {bool(settings.activation_checkpointing): settings.token_budget} | keeping


def with_budgets(settings: Settings, budgets: Budgets) -> Settings:
    budgets = budgets_of(settings) | budgets
    above = None if settings.recompute_above is None else budgets[False]
    budget = max(budgets[bool(settings.activation_checkpointing)], 1)
    return settings.model_copy(update={"token_budget": budget, "recompute_above": above})


@dataclass(frozen=True)
class Measurement:
    tokens: int
    recomputes: bool
    growth: int
    """How far the slice raised memory above its level between steps."""


@dataclass
class Corrector:
    """Scales the cost model to the peaks that a rank measures. `free` is what there is between steps."""

    cost: MemoryCost | None
    _scales: dict[bool, float] = field(default_factory=dict)

    def before_slices(self, current: Budgets, free: int) -> Budgets:
        """The libraries may have taken more for themselves than was planned."""
        if self.cost is None:
            return current
        lowered = dict(current)
        for kind, budget in current.items():
            if self._is_tight(self._curve(kind).bytes_for(min(budget, self.cost.largest)), free):
                lowered[kind] = self._fitting(kind, free, 1)
        return lowered

    def after_rehearsal(self, current: Budgets, worst: list[Measurement], free: int, may_raise: bool) -> Budgets:
        """`may_raise`: the peaks are exact, and no slice that could need more has gone unrehearsed."""
        corrected = dict(current)
        for each in worst:
            kind, scale = each.recomputes, max(self._scale(each), LEAST_SCALE)
            self._scales[kind] = scale if may_raise else max(scale, 1)
            fitting = self._fitting(kind, free, self._scales[kind])
            if self._is_tight(each.growth, free):
                corrected[kind] = min(current[kind], fitting)
            elif may_raise and self.cost and each.tokens * 2 >= current[kind] <= fitting / WORTH_RAISING:
                corrected[kind] = fitting
        return corrected

    def after_steps(self, current: Budgets, fullest: list[Measurement], free: int) -> Budgets:
        """What would fit now, if that is more. The worst slice may be still to come, so a low peak proves nothing."""
        scales = dict(self._scales)
        for each in fullest:
            scales[each.recomputes] = max(scales.get(each.recomputes, 1), self._scale(each))
        ran, unknown = max((each.tokens for each in fullest), default=0), max([1, *scales.values()])
        return {
            kind: max(
                min(self._fitting(kind, free, scales.get(kind, unknown)), BOLDEST_RISE * max(budget, ran)), budget
            )
            for kind, budget in current.items()
        }

    def _is_tight(self, growth: float, free: int) -> bool:
        return growth > free * (1 - ALLOCATOR_SHARE / 2)

    def _curve(self, recomputes: bool) -> MemoryCurve:
        return self.cost.curve(recomputes) if self.cost else IN_PROPORTION

    def _scale(self, measured: Measurement) -> float:
        return measured.growth / self._curve(measured.recomputes).bytes_for(measured.tokens)

    def _fitting(self, recomputes: bool, free: int, scale: float) -> int:
        return self._curve(recomputes).tokens_within(free * (1 - ALLOCATOR_SHARE) / scale)
