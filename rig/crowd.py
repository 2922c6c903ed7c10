"""Many simulated ranks, each a thread with its own connection to a real store."""

import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from deepspeed_clean.distributed import RankAgreement

from . import stores

MESSAGE = "x" * 800  # About the size of a teardown's first message.
ROUNDS = 4  # As many as a teardown that gathers has.


def meet(host, size):
    """Returns each rank's last verdict, the bytes through the store, the keys left, and the seconds."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ.update(stores.NO_LOOKUPS)
    sys.setswitchinterval(1)  # Otherwise each thread that waits for the GIL wakes 200 times a second.
    clients = [host.connect() for _ in range(size)]
    keys = clients[0].num_keys()
    agreements = [
        RankAgreement(range(size), 300, "the test", client=(client, rank)) for rank, client in enumerate(clients)
    ]
    for agreement in agreements:
        agreement._store = stores.Counting(agreement._store)

    def attend(agreement):
        return [agreement.agree(f"topic {number}", MESSAGE, len) for number in range(ROUNDS)][-1]

    started = time.perf_counter()
    with ThreadPoolExecutor(size) as pool:
        verdicts = list(pool.map(attend, agreements))
    seconds = time.perf_counter() - started
    return verdicts, sum(agreement._store.nbytes for agreement in agreements), clients[0].num_keys() - keys, seconds
