"""Celery's own thread and the supervisor's share Celery's record of requests."""

import pytest
from celery.worker import state

import skillyard_worker.celery_app  # noqa: F401


class Request:
    pass


@pytest.mark.parametrize("name", ["reserved_requests", "active_requests"])
def test_a_request_may_finish_while_celery_goes_through_them(name):
    shared, requests = getattr(state, name), [Request() for _ in range(3)]
    shared.update(requests)
    seen = []
    for request in shared:
        seen.append(request)
        shared.discard(request)
    assert (len(seen), len(shared)) == (3, 0)
