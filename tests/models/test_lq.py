import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tabpg import LQ, ModelError, TooLargeError

PLANE = {"A": [[1, 0.1], [0, 1]], "B": [0, 0.1], "Q": 1, "R": 0.1}


def test_numbers_and_vectors_stand_for_diagonal_matrices():
    lq = LQ(**PLANE, noise=[0.1, 0.2])
    assert lq == LQ(lq.A, [[0], [0.1]], np.eye(2), [[0.1]], 0.95, np.eye(2), np.diag([0.1, 0.2]))
    assert_array_equal(LQ(**PLANE).noise, np.zeros((2, 2)))
    assert LQ(1, [1, 2], 1, 1).B.shape == (1, 2)


def test_equality_follows_the_matrices_and_the_objective():
    lq = LQ(**PLANE)
    assert len({lq, lq.replace(name="other"), pickle.loads(pickle.dumps(lq))}) == 1
    changes = {"A": np.eye(2), "B": [1, 1], "Q": 2, "R": 2, "start": 2, "noise": 2, "gamma": 0.5}
    others = {lq.replace(**{key: value}) for key, value in (changes | {"horizon": 3}).items()}
    assert len(others | {lq}) == 9


def test_a_model_is_immutable_and_keeps_its_own_copy():
    A = np.eye(2)
    lq = LQ(**PLANE | {"A": A})
    A[0, 0] = 5
    assert lq.A[0, 0] == 1 and not lq.A.flags.writeable
    with pytest.raises(AttributeError, match="replace"):
        lq.gamma = 0.5


def test_the_summary_states_the_objective():
    text = repr(LQ(**PLANE, horizon=7, name="cart"))
    assert "cart (horizon 7, gamma = 0.95)" in text and "[[1, 0.1], [0, 1]]" in text


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"A": [1, 2]}, "A has shape .* square"),
        ({"A": []}, "A has shape"),
        ({"A": [[1, np.nan], [0, 1]]}, r"A\[0, 1\] is nan"),
        ({"B": [1, 2, 3]}, r"must be \(2, m\)"),
        ({"B": np.zeros((2, 0))}, r"must be \(2, m\)"),
        ({"Q": -1}, "eigenvalue -1. It is a cost"),
        ({"Q": 1e60}, "Change its units"),
        ({"R": np.eye(2)}, r"must be \(1, 1\)"),
        ({"noise": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"start": [[1, 2], [2, 1]]}, "It is a covariance"),
        ({"gamma": 1.5}, "from 0 to 1"),
        ({"horizon": 0}, "at least 1"),
        ({"average": True}, "no average-reward"),
        ({"gama": 1}, "Did you mean 'gamma'"),
    ],
)
def test_bad_input_is_named(changes, text):
    with pytest.raises(ModelError, match=text):
        LQ(**PLANE).replace(**changes)


def test_a_huge_horizon_is_refused():
    with pytest.raises(TooLargeError, match="at most 100,000"):
        LQ(**PLANE, horizon=10**9)
