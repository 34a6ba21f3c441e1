"""How a step's rows are dealt to ranks and cut into slices, and which of those slices are rehearsed."""

import math
import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import Row, Tokens
from tuneguard_trainer.engine.slicing.costs import TimeCost
from tuneguard_trainer.engine.slicing.limits import Layout, SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step
from tuneguard_trainer.engine.slicing.worst import worst_slices, worth_rehearsing

FLAT = Layout(flat=True)
TIMES = st.builds(TimeCost, st.integers(0, 60))
PADDED_LIMITS = st.builds(SliceLimits, st.integers(1, 12), st.integers(1, 400), TIMES)
LIMITS = st.builds(
    SliceLimits,
    st.integers(1, 12),
    st.integers(1, 2000),
    st.builds(TimeCost, st.integers(0, 900), st.sampled_from([300, math.inf])),
    st.builds(Layout, st.booleans()),
    st.sampled_from([0, 100, 600, math.inf]),
)
LENGTHS = st.lists(st.integers(2, 500), min_size=1, max_size=40)


def alone(lengths, limits):
    return [each.slices[0] for each in plan_step(lengths, 1, limits)]


def sizes(lengths, ranks, limits):
    """For each round, the tokens of each rank's slice."""
    rounds = plan_step(lengths, ranks, limits)
    return [[limits.layout.tokens([lengths[row] for row in members]) for members in each.slices] for each in rounds]


def merit(lengths, plan, limits):
    padded = sum(len(each) * max(lengths[row] for row in each) for each in plan)
    return padded + limits.time.overhead * len(plan), len(plan), sum(len(each) ** 2 for each in plan)


def allowed(lengths, plan, limits):
    return all(
        len(each) <= 1
        or (len(each) <= limits.rows and limits.layout.tokens([lengths[n] for n in each]) <= limits.tokens)
        for each in plan
    )


def groupings(rows):
    if not rows:
        yield []
        return
    for rest in groupings(rows[1:]):
        yield [rows[:1], *rest]
        for index, group in enumerate(rest):
            yield [*rest[:index], rows[:1] + group, *rest[index + 1 :]]


@settings(max_examples=400)
@given(LENGTHS, st.integers(1, 8), LIMITS)
def test_every_row_runs_once_within_the_limits_and_ranks_stay_in_step(lengths, ranks, limits):
    rounds = plan_step(lengths, ranks, limits)
    slices = [members for each in rounds for members in each.slices]
    assert sorted(row for each in slices for row in each) == list(range(len(lengths)))
    assert all(len(each.slices) == ranks and any(each.slices) for each in rounds)
    assert allowed(lengths, slices, limits)
    assert all(lengths[each[0]] == max(lengths[row] for row in each) for each in filter(None, slices))
    for each, tokens in zip(rounds, sizes(lengths, ranks, limits), strict=True):
        assert each.recomputes == (max(tokens) > limits.recompute_above)


@given(LENGTHS, st.integers(1, 8), LIMITS, st.randoms())
def test_the_order_of_a_steps_rows_makes_no_difference(lengths, ranks, limits, rng):
    assert sizes(rng.sample(lengths, len(lengths)), ranks, limits) == sizes(lengths, ranks, limits)


@pytest.mark.parametrize("layout", [FLAT, Layout()])
def test_one_rank_takes_the_long_row_while_the_other_takes_many_short_ones(layout):
    assert sizes([400] + [20] * 15, 2, SliceLimits(16, 10**6, layout=layout)) == [[400, 300]]


def test_the_other_ranks_fill_up_the_round_of_a_row_above_the_budget():
    assert sizes([900] + [100] * 13, 2, SliceLimits(16, 900, layout=FLAT, recompute_above=200)) == [
        [900] * 2,
        [200] * 2,
    ]


def test_a_long_row_counts_for_more_than_its_tokens():
    limits = SliceLimits(128, 10**6, TimeCost(attention_span=1000), FLAT)
    assert sizes([1000] + [10] * 60 + [100] * 12, 2, limits) == [[1000, 1800]]


def test_narrow_slices_keep_their_activations_unless_a_slice_costs_more_than_recomputing():
    def plan(overhead, lengths):
        limits = SliceLimits(64, 1600, TimeCost(overhead), FLAT, recompute_above=400)
        return [(len(each.slices[0]), each.recomputes) for each in plan_step(lengths, 1, limits)]

    assert plan(35, [100] * 16) == [(4, False)] * 4
    assert plan(768, [100] * 16) == [(16, True)]
    assert plan(35, [500] + [100] * 8) == [(1, True), (4, False), (4, False)]
    assert plan(35, [500, 20]) == [(2, True)]


@pytest.mark.parametrize(("batch_size", "long_rows"), [(64, 0), (128, 0), (512, 0.02)])
def test_eight_sharded_ranks_use_95_percent_of_their_token_slots_and_run_no_filler(batch_size, long_rows):
    rng, useful, slots = random.Random(0), 0, 0
    limits = SliceLimits(batch_size, 32768, TimeCost.on(gpu=True, sharded=True, hidden_size=4096), FLAT, 4096)
    for _ in range(30):
        lengths = [
            rng.randint(1920, 3840) if rng.random() < long_rows else 16 + int(rng.gammavariate(2, 87))
            for _ in range(batch_size)
        ]
        rounds = sizes(lengths, 8, limits)
        assert all(map(all, rounds))
        useful, slots = useful + sum(lengths), slots + 8 * sum(map(max, rounds))
    assert useful / slots > 0.95


@given(st.integers(1, 200), st.integers(1, 60), PADDED_LIMITS, st.builds(Layout, st.booleans()))
def test_equal_rows_take_as_few_slices_as_fit_and_share_them_evenly(count, length, limits, layout):
    widths = list(map(len, alone([length] * count, SliceLimits(limits.rows, limits.tokens, limits.time, layout))))
    assert len(widths) == -(-count // max(min(limits.rows, limits.tokens // length), 1))
    assert max(widths) - min(widths) <= 1


@settings(deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=7), PADDED_LIMITS)
def test_no_grouping_of_padded_rows_is_cheaper(lengths, limits):
    rivals = [each for each in groupings(list(range(len(lengths)))) if allowed(lengths, each, limits)]
    assert merit(lengths, alone(lengths, limits), limits)[0] == min(merit(lengths, each, limits)[0] for each in rivals)


@settings(deadline=None, max_examples=300)
@given(st.lists(st.integers(1, 60) | st.sampled_from([8, 9, 30]), min_size=1, max_size=11), PADDED_LIMITS)
def test_among_the_cheapest_padded_cuts_it_takes_the_fewest_and_then_the_most_even(lengths, limits):
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    every = (cuts for count in range(len(rows)) for cuts in combinations(range(1, len(rows)), count))
    rivals = ([rows[start:end] for start, end in pairwise([0, *cuts, len(rows)])] for cuts in every)
    best = min(merit(lengths, each, limits) for each in rivals if allowed(lengths, each, limits))
    assert merit(lengths, alone(lengths, limits), limits) == best


def test_a_long_row_is_padded_alone_unless_a_slice_costs_more_than_the_padding():
    on_cpu, on_gpu = (SliceLimits(4, 8192, TimeCost.on(gpu)) for gpu in (False, True))
    assert alone([20, 20, 120, 20], on_cpu) == [[2], [0, 1, 3]]
    assert alone([20, 20, 120, 20], on_gpu) == [[2, 0, 1, 3]]


def test_a_pair_counts_once_and_a_slice_is_told_as_it_is_laid_out():
    def row(*lengths):
        return Row(*(Tokens([5] * each, [5] * each) for each in lengths))

    rows = [row(100, 40), row(10, 10)]
    shapes = [str(each.shape(rows)) for each in (FLAT, Layout(True, 64), Layout(), Layout(False, 64))]
    assert shapes == ["80 tokens in 2 rows", "128 tokens in 2 rows", "2 x 100 tokens", "2 x 128 tokens"]
    assert str(FLAT.shape([row(7)] * 3)) == "3 x 7 tokens"


@given(LENGTHS, st.integers(1, 3), LIMITS, st.integers(0, 3))
def test_the_worst_slices_are_the_worst_of_all_that_are_to_come(lengths, ranks, limits, done):
    schedule, steps = Schedule(len(lengths), 6, seed=1, total_steps=12), []
    for epoch in range(12):
        schedule.set_epoch(epoch)
        steps += schedule
    assert list(schedule.steps_after(done)) == list(enumerate(steps, 1))[done:]
    answers = [length * (number % 4) // 3 for number, length in enumerate(lengths)]

    needs = {False: [], True: []}
    for numbers in steps[done:]:
        for each in plan_step([lengths[number] for number in numbers], ranks, limits):
            for rows in ([numbers[row] for row in members] for members in each.slices if members):
                run = [lengths[number if limits.layout.flat else rows[0]] for number in rows]
                needs[each.recomputes].append((sum(run), sum(np.square(run)), sum(answers[number] for number in rows)))
    found = worst_slices(schedule.steps_after(done), np.array(lengths), np.array(answers), ranks, limits).slices
    assert all(set(each.numbers) <= set(steps[each.step - 1]) for each in found)
    for recomputes, expected in needs.items():
        rivals = [each.needs for each in found if each.recomputes == recomputes]
        assert list(map(max, zip(*rivals, strict=True))) == list(map(max, zip(*expected, strict=True)))


def search(steps, answers=None, budget=1000):
    lengths = np.concatenate(steps)
    numbers = np.split(np.arange(len(lengths)), np.cumsum(list(map(len, steps)))[:-1])
    scored = lengths if answers is None else np.concatenate(answers)
    limits = SliceLimits(64, budget, layout=FLAT)
    return worst_slices(enumerate((each.tolist() for each in numbers), 1), lengths, scored, 1, limits)


def test_a_long_row_is_found_among_more_steps_than_are_planned():
    steps = [[300, 300]] * 5000
    steps[4321] = [450, 2]
    assert [(each.step, each.needs.tokens) for each in search(steps).slices] == [(1, 600), (4322, 452)]


def test_the_rehearsal_takes_the_fullest_slice_and_only_as_many_more_as_a_step_has_time_for():
    def rehearsed(rows_in_a_step, keeps_scores=False):
        steps = [[100] * rows_in_a_step, [800] + [100] * (rows_in_a_step - 10), [80] * rows_in_a_step]
        answers = [[1] * len(steps[0]), [1] * len(steps[1]), steps[2]]
        chosen, is_complete = worth_rehearsing(search(steps, answers), None, keeps_scores)
        return [each.step for each in chosen], is_complete

    assert rehearsed(10) == ([1], False)
    assert rehearsed(10, keeps_scores=True) == ([2], False)
    assert rehearsed(50) == ([1, 3], True)
    # Step 2's slice has the most scores, but it opens its step. Step 1's has the most of those that find gradients.
    assert rehearsed(50, keeps_scores=True) == ([2, 1, 3], True)


def test_of_equal_slices_the_rehearsal_takes_one_that_finds_gradients_in_memory():
    chosen, is_complete = worth_rehearsing(search([[500] * 8]), None, keeps_scores=False)
    assert ([each.follows_another for each in chosen], is_complete) == ([True], True)
