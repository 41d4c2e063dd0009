import pytest

from plumbing.samples import Sample
from plumbing.verifiers import is_right, is_well_formed


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("23 + 48 = 71.", "71", True),
        ("71 is wrong, it is 72", "71", False),
        ("171", "71", False),
        ("It is -71", "71", False),
        ("100-71", "71", True),
        ("7.1", "1", False),
        ("about .5", "1/2", True),
        ("She has $1,200.00", "48/2 = 24\n#### 1200", True),
        ("#### 18\nfor 9 eggs", "9 * 2\nA: 18", True),
        (r"\boxed{51} of 76", "51.0", True),
        (r"so \boxed{\frac{a}{2}}", r"\frac{a}{2}", True),
        ("The capital is paris.", "Paris", True),
        ("unhappy", "happy", False),
        ("1/0", "5", False),
        ("", "0", False),
    ],
)
def test_answers(completion, answer, right):
    assert is_right(completion, answer) is right


@pytest.mark.parametrize(
    ("completion", "finished", "expected"),
    [
        ("It is 70.", True, True),
        ("It is 71", False, False),
        ("71, I think", True, False),
        ("", True, False),
    ],
)
def test_format(completion, finished, expected):
    assert is_well_formed(Sample("Q", completion, answer="71", finished=finished)) is expected
