"""What `math_answer` makes of a reply."""

import pytest
from scripted import replied, scores

from snaketune.data.rows import read_rows
from snaketune.scoring.metric import TIMED_OUT
from snaketune.tasks.maths import math_answer


def score(reply, reference, question="Work it out."):
    return math_answer(replied(reply, reference, {"prompt": [{"role": "user", "content": question}]}))


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"3\sqrt{11}", r"\sqrt{99}", "11"),
        (r"\frac{\pi}{4}", r"\pi/4", "4"),
        ("(2, 5)", r"\left(2,5\right)", "(5, 2)"),
        (r"8\pi", r"8 \pi", "8"),
        ("xy + 3", "3+yx", "3"),
        (r"\frac{-5}{7}", r"-\dfrac57", "7"),
        ("3^{7}", "2187", "7"),
        ("5", "x=5", "x=6"),
        ("0.5", r"\frac12", "12"),
        ("45", r"45^\circ", r"46^\circ"),
        ("50", r"50\%", r"5\%"),
        ("12.5%", "0.125", "125"),
        ("1e-05", "0.00001", "5"),
        ("1 1/2", "1.5", "1"),
        ("2 + 2 = 4", "4", "2"),
        ("no solution", r"\text{no solution}", "0"),
        ("The answer is at most $2 for 3.\n#### 1,200", "1200", "2"),
    ],
)
@pytest.mark.parametrize(
    "form", ["{}", r"First 99. So $\boxed{{{}}}$.", "First 99. The answer is {}.", "<answer>{}</answer>"]
)
def test_an_answer_is_compared_by_its_value(reference, right, wrong, form):
    assert [score(form.format(answer), reference) for answer in (right, wrong)] == [True, False]


@pytest.mark.parametrize(
    ("reply", "reference", "right"),
    [
        ("3 boxes of 400 make $1,200.", "so\n#### 1200", True),
        ("The answer is 18 eggs, over 7 days.", "#### 18", True),
        (r"So \boxed{\frac{1}{2}}, not 3.", "0.5", True),
        ("<think>5</think>It is 10-4", "-4", False),
        ("It falls to \N{MINUS SIGN}4.", "#### -4", True),
        ("It is 18, or maybe 19", "#### 18", False),
        (r"$\boxed{18}$ or $\boxed{19}$", "#### 19", False),
        ("#### Step 1\nAdd 5.\n#### Step 2\nThat makes 12.", "12", True),
        ("#### 1. Add\nAdd 5.\n#### 2. Sum up\nThat makes 12.", "2", False),
        ("#### 12\n\nQuestion: what of 7?", "12", True),
        (r"5\sqrt{7} cm", "5", False),
        ("答案是18", "18", True),
        ("1/0", "#### 1", False),
        ("", "#### 0", False),
    ],
)
def test_the_final_answer_is_found(reply, reference, right):
    assert score(reply, reference) == right


@pytest.mark.parametrize(
    ("question", "copy", "answer"),
    [("What is 12 + 7?", "12+7", "19"), (r"Simplify $\sqrt{50}$.", r"\boxed{\sqrt{50}}", r"5\sqrt{2}")],
)
def test_the_questions_own_expression_is_no_answer(question, copy, answer):
    assert [score(reply, answer, question) for reply in (copy, question, answer)] == [False, False, True]
    assert score(copy, answer)
    assert score("12 + 7 = 19", "19", question)


def test_an_answer_that_cannot_be_worked_out_in_time_is_named_and_the_import_is_not_timed(capfd):
    made = [replied(reply, "4", place=f"rows:{n}") for n, reply in enumerate(["4", "$9^{9^{9^9}}$"])]
    assert scores(made, "math_answer", 0.5) == [1, TIMED_OUT]
    assert capfd.readouterr().err == "warning: rows:1: math_answer took longer than its timeout of 0.5 s\n"


@pytest.mark.slow
def test_every_gsm8k_solution_has_its_own_answer_and_no_other(public_data):
    for row in read_rows(public_data / "gsm8k/test.jsonl"):
        number = int(row["answer"].rpartition("####")[2].replace(",", ""))
        assert [score(f"It is {n}.", row["answer"]) for n in (number, number + 1)] == [True, False]


@pytest.mark.slow
def test_on_math_500_gold_replies_score_and_other_problems_solutions_do_not(public_data):
    rows = list(read_rows(public_data / "math/test.jsonl"))
    for row in rows:
        replies = row["answer"], rf"\boxed{{{row['answer']}}}", row["solution"]
        assert all(score(reply, row["answer"], row["problem"]) for reply in replies), row["answer"]
    pairs = [(row, rows[at - shift]) for shift in (1, 2, 3, 4) for at, row in enumerate(rows)]
    others = [(row["answer"], other) for row, other in pairs if row["answer"] != other["answer"]]
    paid = [{gold, other["answer"]} for gold, other in others if score(other["solution"], gold)]
    print(f"{len(paid)} of {len(others)} solutions of other problems are paid: {paid}")
    assert all(pair == {"5", "x=5"} for pair in paid)
