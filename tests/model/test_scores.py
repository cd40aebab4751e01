from decimal import Decimal

import pytest

from turnspan._model.scores import checked_score


@pytest.mark.parametrize(("given", "stored"), [(True, True), (3, 3.0), (0.5, 0.5), (Decimal("0.25"), 0.25)])
def test_a_bool_stays_a_bool_and_any_other_number_becomes_a_float(given, stored):
    value = checked_score("task.solved-1", given)
    assert value == stored
    assert type(value) is type(stored)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400, Decimal("sNaN"), "1", None])
def test_a_value_that_is_no_finite_number_is_refused(value):
    with pytest.raises(ValueError, match="the score solved must be True, False or a finite number"):
        checked_score("solved", value)


@pytest.mark.parametrize("name", ["", "two words", "x" * 65, "line\n", None])
def test_a_name_that_cannot_be_part_of_an_attribute_is_refused(name):
    with pytest.raises(ValueError, match="cannot name a score"):
        checked_score(name, 1)
