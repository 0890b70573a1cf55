"""Step 1: take the receipt that the master vouches for, and no other."""

from collections.abc import Sequence

from airflow_amr.model.errors import DamagedError, MalformedError
from airflow_amr.model.job import Order
from airflow_amr.model.receipt import MAX_RECEIPT_BYTES, Receipt
from airflow_amr.model.value import is_digest, value_digest
from airflow_amr.storage.blobs import read_small
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.signing import PublicKey, unseal


def pin(storage: Storage, order: Order, worker: str, digest: str, keys: Sequence[PublicKey]) -> tuple[bytes, Receipt]:
    """The sealed receipt and its content. A worker that has enrolled `keys` must have signed it with one."""
    if not is_digest(digest):
        raise DamagedError("the worker did not report a receipt's digest")
    sealed = read_small(storage, f"{order.folder}/{digest}", digest, MAX_RECEIPT_BYTES)
    try:
        receipt = unseal(sealed, Receipt, keys or None)
    except MalformedError as error:
        raise DamagedError(str(error)) from error
    claimed = (receipt.job, receipt.attempt, receipt.order, receipt.worker)
    if claimed != (order.job.id, order.attempt, value_digest(order), worker):
        raise DamagedError("the receipt is for another job, attempt, input or worker")
    expected = [(stage, order.job.segments_made(stage)) for stage in order.stages]
    if [(stage.stage, len(stage.output)) for stage in receipt.stages] != ([] if receipt.failure else expected):
        raise DamagedError("the receipt does not list the files that the task makes")
    return sealed, receipt
