"""Published outputs, as a reader finds them."""

from typing import NamedTuple

from airflow_amr.model.errors import MalformedError, UsageError
from airflow_amr.model.manifest import MANIFEST_NAME, METADATA_FOLDER, Manifest
from airflow_amr.model.value import digest_of
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.signing import unseal


class Dataset(NamedTuple):
    digest: str
    """Of the sealed manifest, which holds the digests of all the rest."""
    manifest: Manifest
    metadata: str
    """The URL of the folder that the manifest was found in."""
    sealed: bytes

    @property
    def provenance(self) -> str:
        return self.manifest.provenance or self.metadata


def find_dataset(storage: Storage, output: str) -> Dataset | None:
    """The dataset that is published at `output`, if one is. Its signature is not checked."""
    return read_dataset(storage, f"{output}/{METADATA_FOLDER}")


def read_dataset(storage: Storage, metadata: str) -> Dataset | None:
    url = f"{metadata}/{MANIFEST_NAME}"
    try:
        with storage.open_read(url) as stream:
            sealed = stream.read()
        return Dataset(digest_of(sealed), unseal(sealed, Manifest, None), metadata, sealed)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except MalformedError as error:
        raise UsageError(f"Cannot read {url}: {error}.") from error
