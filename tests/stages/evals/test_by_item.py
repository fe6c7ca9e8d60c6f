import pytest

from quantship.core.step import Step
from quantship.core.store import Store
from quantship.stages.evals.by_item import compute_by_item

STEP = Step("squares", "m", "Q4_K_M", {"file": "a"})


def square(store, numbers, step=STEP, fails_at=None):
    computed = []

    def compute(job, requests):
        if fails_at in requests:
            raise KeyboardInterrupt
        computed.extend(requests)
        return [number * number for number in requests]

    assert compute_by_item(store, step, numbers, compute, batch=2) == [number * number for number in numbers]
    return computed


def test_only_new_items_are_computed_in_whatever_order_they_come(store):
    assert square(store, [1, 2, 2, 3]) == [1, 2, 3]
    assert square(store, [4, 3, 1]) == [4]
    assert square(store, [1], Step("squares", "m", "Q4_K_M", {"file": "b"})) == [1]


def test_an_interrupted_run_keeps_its_finished_batches(store):
    with pytest.raises(KeyboardInterrupt):
        square(store, [1, 2, 3, 4], fails_at=4)
    assert square(store, [1, 2, 3, 4]) == [3, 4]


def test_a_run_records_the_stored_batches_that_it_uses_so_that_gc_keeps_them(store):
    square(store, [1, 2, 3, 4])
    later = Store(store.home)
    square(later, [4])
    assert later.steps() == store.steps()[1:]
