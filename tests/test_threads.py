import pytest

from tabpg.threads import Team


@pytest.mark.parametrize(("size", "threads"), [(10, 0), (10, 1), (10, 3), (2, 5), (0, 2)])
def test_a_team_covers_each_row_once_and_in_order(size, threads):
    with Team(size, threads) as team:
        for offset in (0, 100):
            parts = team.run(lambda shift, begin, end: range(shift + begin, shift + end), offset)
            assert [row for part in parts for row in part] == list(range(offset, offset + size))


def test_an_error_on_another_thread_reaches_the_caller():
    with Team(2, 2) as team, pytest.raises(ZeroDivisionError):
        team.run(lambda begin, end: 1 / (1 - begin))
