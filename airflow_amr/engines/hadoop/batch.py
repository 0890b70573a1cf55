"""The orders that one container runs.

Each container costs a JVM, so a wave with more tasks than the cluster has room for runs several in each.
"""

import heapq
import math
from collections.abc import Sequence

from airflow_amr.model.job import Order
from airflow_amr.model.value import Value, digest_of

BATCHES_FILE = "batches.zip"
"""Holds each batch under the kind and number of the Hadoop task that runs it, such as `m0` or `r3`."""

_TASKS_PER_CONTAINER = 32
_BYTES_PER_CONTAINER = 256 << 20
_START_COST_BYTES = 1 << 20


class Batch(Value):
    wave: str
    orders: tuple[Order, ...]
    node_key: str
    hdfs: dict[str, str]
    """The part of Hadoop's configuration that an HDFS client needs."""
    standing_by: int = 0
    """For orders that still lack their segments, how many containers wait for them."""
    encrypted_credentials: bytes = b""
    """In place of the orders' own, if the wave has hosts to avoid."""


def count_containers(orders: Sequence[Order], room: int) -> int:
    """One for each task while there is room. Beyond that, as few as keep the loss of one cheap."""
    by_size = sum(map(_weight, orders)) / _BYTES_PER_CONTAINER
    return min(len(orders), math.ceil(max(room, by_size, len(orders) / _TASKS_PER_CONTAINER)))


def count_standby_containers(reduces: Sequence[Order], maps: Sequence[Order], room: int) -> int:
    """0 unless all fit at once, taking their input to be as large as the maps'. A longer job gains too little."""
    by_size = sum(map(_weight, maps)) / _BYTES_PER_CONTAINER
    fewest = min(len(reduces), max(by_size, len(reduces) / _TASKS_PER_CONTAINER))
    return min(len(reduces), room) if fewest <= room else 0


def share_out(orders: Sequence[Order], containers: int) -> list[list[Order]]:
    """Give each order, largest first, to the emptiest container. Whoever reattaches gets the same answer."""
    batches: list[list[Order]] = [[] for _ in range(containers)]
    loads = [(0, index) for index in range(containers)]
    for order in sorted(orders, key=lambda order: (-_weight(order), order.attempt)):
        load, index = loads[0]
        batches[index].append(order)
        heapq.heapreplace(loads, (load + _weight(order), index))
    return batches


def _weight(order: Order) -> int:
    size = order.split.length if order.split else sum(segment.blob.size for segment in order.segments)
    return size + _START_COST_BYTES


def barring_mark(work: str, wave_id: str, worker: str) -> str:
    """While this exists, the worker turns down the wave's orders. It is for a worker barred after the wave began."""
    return f"{work}/barred-{wave_id}-{digest_of(worker.encode())}"
