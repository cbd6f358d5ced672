"""A client that asks from the first second, as a load balancer's users do."""

import http.client
import json
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager


def status_of(port, method, path, body=None):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=600)) as link:
            link.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            return link.getresponse().status
    except (OSError, http.client.HTTPException):
        return "unreachable"


@contextmanager
def polling(port, model):
    """Yields a count of the statuses that completions and /health get, ten times a second."""
    statuses, is_over = Counter(), threading.Event()

    def poll():
        body = {"model": str(model), "prompt": "In the beginning", "max_tokens": 2}
        while not is_over.is_set():
            statuses[status_of(port, "POST", "/v1/completions", body)] += 1
            statuses[status_of(port, "GET", "/health")] += 1
            time.sleep(0.1)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield statuses
    finally:
        is_over.set()
        thread.join()
