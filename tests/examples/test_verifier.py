import pytest

from toy_data import is_right


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("23 + 48 = 71.", "71", True),
        ("71 is wrong, it is 72", "71", False),
        ("171", "71", False),
        ("It is -71", "71", False),
        ("100 - 29 = 71", "71", True),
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
        # A number that is only part of the answer
        (r"\boxed{\frac{3}{5}}", "5", False),
        (r"\boxed{7\sqrt{5}}", "5", False),
        (r"It is 7\sqrt{5}.", "7", False),
        ("It is $2x + 5$", "5", False),
        (r"\boxed{3, 5}", "5", False),
        (r"\boxed{1 + \sqrt{5}}", r"\sqrt{5}", False),
        ("100-71", "71", False),
        ("a / b", "b", False),
        # Work that is left undone
        ("What is 23 + 48?", "71", False),
        (r"\boxed{2^3}", "8", False),
        ("The numbers are 23 48", "71", False),
        # Other ways to write one value
        (r"\boxed{\frac{\sqrt{5}}{3}}", r"\frac{\sqrt{5}}{3}", True),
        (r"\boxed{\dfrac{2}{4}}", "0.5", True),
        (r"So it is \(1 + x^2\).", "x^2+1", True),
        (r"\boxed{(1, 2)}", "(1,2)", True),
        (r"\boxed{5 \text{ apples}}", "5", True),
        (r"\boxed{\text{Paris}}", "Paris", True),
        ("<answer>\n7\n</answer> from 2+5", "7", True),
        ("**71** (the sum), I think!", "71", True),
        ("答案是71。", "71", True),
        ("He earns $<<1500*12=18000>>18,000/year", "18000", True),
        ("Twice that (so 142)", "142", True),
        ("It is C#", "C#", True),
        ("7", "007", True),
        # Equal only as maths, or only once rounded
        (r"\boxed{god}", "dog", False),
        ("2024-05-01", "2024-01-05", False),
        ("2:5", "12:30", False),
        ("0.0000002", "0.0000001", False),
        # A heading is no answer.
        ("#### Step 2: add them\nThe answer is 10.", "10", True),
        ("#### Step 2: add them\nThe answer is 10.", "2", False),
        ("#### Step 2: add them. The answer is 10.", "2", False),
        pytest.param("#" * 4000, "10", False, id="hashes"),
        pytest.param("#### " * 1000, "10", False, id="marks"),
    ],
)
def test_answers(completion, answer, right):
    assert is_right(completion, answer) is right
