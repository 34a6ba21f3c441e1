"""Which rows make a step, how they are sliced, and how a row is cut."""

import random
import time
from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens
from tuneguard_trainer.engine.slicing.limits import SliceLimits
from tuneguard_trainer.engine.slicing.step import plan_step

LIMITS = st.builds(SliceLimits, st.integers(1, 12), st.integers(1, 400), st.integers(0, 60))


def padded(lengths, plan):
    return sum(len(each) * max(lengths[row] for row in each) for each in plan if each)


def merit(lengths, plan, limits):
    return padded(lengths, plan) + limits.overhead * len(plan), len(plan), sum(len(each) ** 2 for each in plan)


def allowed(lengths, plan, limits):
    return all(
        len(each) == 1 or (len(each) <= limits.rows and padded(lengths, [each]) <= limits.tokens) for each in plan
    )


def groupings(rows):
    if not rows:
        yield []
        return
    for rest in groupings(rows[1:]):
        yield [rows[:1], *rest]
        for index, group in enumerate(rest):
            yield [*rest[:index], rows[:1] + group, *rest[index + 1 :]]


@given(
    st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 9), st.integers(1, 2000)
)
def test_every_row_runs_once_within_the_limits_and_ranks_stay_in_step(lengths, ranks, rows, tokens):
    plans = plan_step(lengths, ranks, SliceLimits(rows, tokens))
    slices = [each for plan in plans for each in plan]
    assert sorted(row for each in slices for row in each) == list(range(len(lengths)))
    assert len(plans) == ranks
    assert len({len(plan) for plan in plans}) == 1
    for each in filter(None, slices):
        assert len(each) <= rows
        assert lengths[each[0]] == max(lengths[row] for row in each)
        assert len(each) == 1 or len(each) * lengths[each[0]] <= tokens


def test_short_rows_run_wide_beside_a_row_above_the_budget():
    assert plan_step([10, 900, 10, 10, 5, 5, 5, 5], 2, SliceLimits(4, 100)) == [[[1], [0, 2, 3]], [[4, 5, 6, 7], []]]


@settings(deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=7), LIMITS)
def test_no_grouping_of_the_rows_is_cheaper(lengths, limits):
    (plan,) = plan_step(lengths, 1, limits)
    rivals = [each for each in groupings(list(range(len(lengths)))) if allowed(lengths, each, limits)]
    assert allowed(lengths, plan, limits)
    assert merit(lengths, plan, limits)[0] == min(merit(lengths, each, limits)[0] for each in rivals)


@settings(deadline=None, max_examples=300)
@given(st.lists(st.integers(1, 60) | st.sampled_from([8, 9, 30]), min_size=1, max_size=11), LIMITS)
def test_among_the_cheapest_cuts_it_takes_the_fewest_and_then_the_most_even(lengths, limits):
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    every = (cuts for count in range(len(rows)) for cuts in combinations(range(1, len(rows)), count))
    rivals = ([rows[start:end] for start, end in pairwise([0, *cuts, len(rows)])] for cuts in every)
    best = min(merit(lengths, each, limits) for each in rivals if allowed(lengths, each, limits))
    assert merit(lengths, plan_step(lengths, 1, limits)[0], limits) == best


@given(st.integers(1, 200), st.integers(1, 60), LIMITS)
def test_equal_rows_take_as_few_slices_as_fit_and_share_them_evenly(count, length, limits):
    widths = [len(each) for each in plan_step([length] * count, 1, limits)[0]]
    widest = max(min(limits.rows, limits.tokens // length), 1)
    assert len(widths) == -(-count // widest)
    assert widths == sorted(widths, reverse=True)
    assert widths[0] - widths[-1] <= 1


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(2, 5), LIMITS)
def test_a_rank_keeps_its_share_and_runs_a_filler_only_when_it_has_no_padding_left(lengths, ranks, limits):
    plans = plan_step(lengths, ranks, limits)
    bounds = [-(-len(lengths) * rank // ranks) for rank in range(ranks + 1)]
    shares = [lengths[start:end] for start, end in pairwise(bounds)]
    alone = [plan_step(share, 1, limits)[0] for share in shares]
    for plan, (start, end), share, own in zip(plans, pairwise(bounds), shares, alone, strict=True):
        rows = [row for each in plan for row in each]
        assert sorted(rows) == list(range(start, end))
        assert [lengths[row] for row in rows] == sorted(share, reverse=True)
        assert plan == sorted(plan, key=lambda each: not each)
        assert len(plan) == max(map(len, alone))
        assert allowed(lengths, plan, limits)
        assert padded(lengths, plan) <= padded(share, own)
        assert all(plan) or padded(lengths, plan) == sum(share)


def test_a_spare_slice_goes_where_it_saves_the_most():
    plans = plan_step([900, 900, 5, 5, 12, 20, 19, 10], 2, SliceLimits(4, 100, overhead=50))
    assert plans == [[[0], [1], [2, 3]], [[5, 6], [4], [7]]]


def test_a_long_row_runs_alone_unless_a_slice_costs_more_than_the_padding():
    lengths = [20, 20, 120, 20]
    on_cpu, on_gpu = (SliceLimits(4, 8192, slice_overhead(gpu, sharded=False)) for gpu in (False, True))
    assert plan_step(lengths, 1, on_cpu) == [[[2], [0, 1, 3]]]
    assert plan_step(lengths, 1, on_gpu) == [[[2, 0, 1, 3]]]


def test_planning_a_large_share_takes_time_in_proportion_to_its_rows():
    lengths = random.Random(0).choices(range(2, 131_072), k=20_000)
    start = time.process_time()
    plan_step(lengths, 1, SliceLimits(len(lengths), 2**40, overhead=10**6))
    assert time.process_time() - start < 1


def test_the_order_of_rows_is_fixed_so_that_any_version_resumes_a_job_on_the_same_rows():
    schedule = Schedule(rows=7, batch_size=3, seed=42, total_steps=5)
    assert list(schedule) == [[3, 6, 4], [0, 1, 5], [2]]
    assert list(schedule.without_first(2)) == [[2]]
    schedule.set_epoch(1)
    assert list(schedule) == [[1, 2, 5], [6, 0, 3]]


@given(st.integers(0, 60), st.integers(1, 60), st.integers(2, 80))
def test_a_cut_row_is_one_piece_of_the_row_and_keeps_some_of_its_answer(prompt, answer, max_length):
    ids = list(range(prompt + answer + 1))
    row = Tokens(ids, [IGNORED] * (prompt + 1) + ids[prompt + 1 :])
    cut = Row(row).truncated(max_length).first
    start = cut.input_ids[0]
    assert len(cut) == min(len(row), max_length)
    assert cut == Tokens(ids[start : start + len(cut)], row.labels[start : start + len(cut)])
    assert cut.trained > 0
    assert (start == 0) == (prompt + 1 < max_length)
