"""The first budgets follow from the cost model, and measured peaks correct them."""

import pytest

from support.jobs import manifest
from tuneguard.api.validation import parse_job
from tuneguard.recovery.start import first_settings
from tuneguard_trainer.engine.slicing.budgets import Corrector, Measurement, planned
from tuneguard_trainer.engine.slicing.costs import MemoryCost, MemoryCurve

KEEPING, RECOMPUTING = MemoryCurve.through({1000: 100_000}), MemoryCurve.through({1000: 10_000})
COST = MemoryCost(KEEPING, RECOMPUTING, room=90_000, largest=16_000)
FIRST, FREE = {False: 900, True: 9000}, 100_000


@pytest.mark.parametrize(
    ("spec", "cost", "expected"),
    [
        ({}, COST, (9000, 900)),
        ({}, None, (16_384, None)),
        ({}, MemoryCost(KEEPING, KEEPING, 10**9, 16_000), (16_384, 16_000)),
        ({}, MemoryCost(KEEPING, RECOMPUTING, -5, 16_000), (1, 0)),
        ({"training": {"tokenBudget": 12_000}}, COST, (12_000, 900)),
        ({"training": {"args": {"activation_checkpointing": True}}}, COST, (9000, None)),
        ({"training": {"args": {"gradient_checkpointing": False}}}, COST, (900, None)),
        ({"training": {"args": {"activation_checkpointing_kwargs": {"every_n_layers": 2}}}}, COST, (9000, None)),
        ({"recovery": {"remedies": ["reduceBatch"]}}, COST, (9000, None)),
    ],
)
def test_the_first_budgets_fill_the_memory_and_a_users_own_setting_wins(spec, cost, expected):
    spec = parse_job(manifest(**spec)).spec
    settings = planned(spec, first_settings(spec), cost)
    assert (settings.token_budget, settings.recompute_above) == expected


def test_a_curve_is_read_between_its_points_and_beyond_them():
    curve = MemoryCurve.through({0: 50, 100: 150, 200: 450})
    assert [curve.bytes_for(each) for each in (50, 150, 300)] == [100, 300, 750]
    assert [curve.tokens_within(each) for each in (10, 100, 300, 750)] == [0, 50, 150, 300]


@pytest.mark.parametrize(
    ("growth", "may_raise", "budget"),
    [(90_000, True, 900), (99_000, False, 818), (54_000, True, 1500), (54_000, False, 900), (900, True, 1800)],
)
def test_the_rehearsals_peak_corrects_the_budget(growth, may_raise, budget):
    corrected = Corrector(COST).after_rehearsal(FIRST, [Measurement(900, False, growth)], FREE, may_raise)
    assert corrected == FIRST | {False: budget}


def test_a_budget_rises_once_the_memory_is_back_but_not_while_its_peaks_stay_high():
    lowered = {False: 450, True: 4500}
    as_traced, twice = Measurement(450, False, 45_000), Measurement(450, False, 90_000)
    assert Corrector(COST).after_steps(lowered, [as_traced], FREE) == FIRST
    assert Corrector(COST).after_steps(lowered, [as_traced], FREE // 2) == lowered
    assert Corrector(COST).after_steps(lowered, [twice], FREE) == lowered
    assert Corrector(COST).after_steps(lowered, [Measurement(450, False, 10)], FREE) == FIRST


def test_without_a_trace_a_budget_rises_in_proportion_to_its_peaks():
    assert Corrector(None).after_steps({True: 100}, [Measurement(100, True, 30_000)], FREE) == {True: 300}
    assert Corrector(None).after_steps({True: 100}, [Measurement(100, True, 0)], FREE) == {True: 400}


def test_a_budget_is_lowered_before_any_slice_if_less_is_free_than_was_planned():
    assert Corrector(COST).before_slices(FIRST, 96_000) == FIRST
    assert Corrector(COST).before_slices(FIRST, 50_000) == {False: 450, True: 4500}
