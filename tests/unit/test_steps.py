"""Which rows make a step, and how a row is cut."""

from hypothesis import given
from hypothesis import strategies as st

from tuneguard_trainer.data.schedule import Schedule
from tuneguard_trainer.data.tokens import IGNORED, Row, Tokens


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
