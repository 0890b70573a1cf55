"""Reduces that stand by in the application of their maps, which saves them a client and a master of their own.

They are that job's reduce tasks, so Hadoop starts them as the last map ends. Their orders go with the maps' and lack
only the segments, which are handed over in a file once the maps are accepted. That file is in the work folder, where
any worker can change it. It names no program, and a receipt for other segments than the plan's is refused.
"""

import re
import secrets
import time
import zipfile
from collections.abc import Sequence

import msgspec

from airflow_amr.model.errors import DamagedError, OutageError
from airflow_amr.model.job import Order, Segment
from airflow_amr.model.value import value_digest
from airflow_amr.storage.filesystems import Storage

PATIENCE_SECONDS = 60
"""An idle container is held this long at most. After a longer audit, a new application adds little."""

_TAG_PREFIX = "amr-standby-"
_REQUESTS_PER_SECOND = 100
_MOST_BYTES = 128 << 20  # more than the segments of the most maps that a job may have


def tag(job_id: str, avoid: frozenset[str]) -> str:
    """Of the application that holds a job's standby. It changes with the hosts that the standby keeps off."""
    return f"{_TAG_PREFIX}{job_id}-{value_digest(sorted(avoid))[:16]}"


def is_tag(text: str) -> bool:
    return text.startswith(_TAG_PREFIX)


def _url(order: Order) -> str:
    return f"{order.job.work}/segments-1.zip"


def hand_over(storage: Storage, orders: Sequence[Order]) -> None:
    url = _url(orders[0])
    partial = f"{url}.{secrets.token_hex(8)}"
    with storage.open_write(partial) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
        for order in orders:
            archive.writestr(order.attempt, msgspec.json.encode(order.segments))
    storage.rename(partial, url)


def is_handed_over(storage: Storage, orders: Sequence[Order]) -> bool:
    return storage.exists(_url(orders[0]))


def await_segments(storage: Storage, orders: Sequence[Order], containers: int) -> list[Order]:
    """The orders with their segments, if those come in time. All of the `containers` ask the NameNode."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_handed_over(storage, orders):
        if time.monotonic() > deadline:
            raise OutageError(
                "This reduce's container was started early to save time, and was given back because the maps took more "
                f"than {PATIENCE_SECONDS} seconds to be audited. The task will run again."
            )
        time.sleep(max(containers / _REQUESTS_PER_SECOND, 0.1))
    with storage.open_read(_url(orders[0])) as file, zipfile.ZipFile(file) as archive:
        texts = (archive.open(order.attempt).read(_MOST_BYTES) for order in orders)
        given = [msgspec.json.decode(text, type=tuple[Segment, ...]) for text in texts]
    attempts_file = re.compile(re.escape(orders[0].job.work) + r"/m-\d+\.\d+/[0-9a-f]{64}")
    if not all(attempts_file.fullmatch(segment.url) for each in given for segment in each):
        raise DamagedError(f"{_url(orders[0])} names a file outside the job's work folder")
    return [msgspec.structs.replace(order, segments=each) for order, each in zip(orders, given, strict=True)]


def key_for_each_reducer(containers: int) -> list[str]:
    """A key for each of Hadoop's reduce tasks, since streaming passes on no status from one that had no input.

    Hadoop hashes a key as the digits of a number in base 31, so these have consecutive hashes.
    """
    return ["".join(chr(48 + number // 31**place % 31) for place in (3, 2, 1, 0)) for number in range(containers)]
