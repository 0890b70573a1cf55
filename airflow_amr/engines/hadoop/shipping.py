"""Getting a wave's files to the nodes.

The pack and the list of containers are cached in the slice's root, which only the publisher can write. Orders go
through Hadoop's staging folder. No program or setting comes from a work folder.
"""

import logging
import math
import re
import secrets
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from airflow_amr.engines.base import Wave
from airflow_amr.engines.hadoop import pack
from airflow_amr.engines.hadoop.batch import BATCHES_FILE, Batch
from airflow_amr.engines.hadoop.standby import waking_keys
from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.storage.filesystems import Storage

log = logging.getLogger(__name__)

_PACK_FOLDER = re.compile(r"pack-[0-9a-f]+(\.[0-9a-f]+)?")
_LEAST_UNUSED_DAYS = 7


def ship(
    storage: Storage,
    wave: Wave,
    batches: Sequence[Batch],
    standby: Sequence[Batch],
    settings: ClusterSettings,
    root: str,
    folder: Path,
) -> list[str]:
    """Put the files in place, the local ones in `folder`, and return the streaming arguments that name them."""
    label = pack.read_label(Path(settings.pack)) if settings.pack else pack.own_label()
    if settings.user:
        storage.let_through(root, settings.user)
    archive = _cached(
        storage, f"{root}/cluster/pack-{label.digest}", "pack.tar", lambda file: _write_pack(settings, file)
    )
    _note_use(storage, archive)
    lines = _cached(
        storage, f"{root}/cluster/lines-{len(batches)}", "lines", lambda file: file.write(b"-\n" * len(batches))
    )
    with zipfile.ZipFile(folder / BATCHES_FILE, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for kind, of_kind in (("m", batches), ("r", standby)):
            for number, batch in enumerate(of_kind):
                file.writestr(f"{kind}{number}", msgspec.json.encode(batch))
    (folder / "keys").write_text("".join(f"{key}\n" for key in waking_keys(len(standby))))
    (folder / "barred").write_text("".join(f"{host}\n" for host in sorted(wave.avoid)))
    shutil.copy(Path(__file__).with_name("node.sh"), folder)
    program = f'/bin/sh node.sh "{settings.python or label.python}"'
    return [
        *("-files", f"{BATCHES_FILE},barred,keys,node.sh"),
        *("-archives", f"{archive}#pack"),
        *("-input", lines),
        *("-inputformat", "org.apache.hadoop.mapred.lib.NLineInputFormat"),
        *("-output", f"{wave.orders[0].job.work}/wave-{wave.id}"),
        *("-outputformat", "org.apache.hadoop.mapred.lib.NullOutputFormat"),
        *("-mapper", program),
        *("-reducer", program),
        *("-partitioner", "org.apache.hadoop.mapred.lib.HashPartitioner"),
        *("-numReduceTasks", str(len(standby))),
    ]


def unused_packs(storage: Storage, root: str, days: float) -> list[str]:
    """The folders of packs that no wave has been given for so many days, or for a week if that is longer.

    Installations of several versions may share a root, so use decides and not version. A pack that is wanted again is
    stored again.
    """
    cutoff = (time.time() - max(days, _LEAST_UNUSED_DAYS) * 86400) * 1000
    names = [name for name in storage.list_names(f"{root}/cluster") if _PACK_FOLDER.fullmatch(name)]
    return [url for url in (f"{root}/cluster/{name}" for name in names) if _last_use(storage, url) < cutoff]


def _note_use(storage: Storage, archive: str) -> None:
    """Making an entry beside the archive dates its folder. YARN fails a job whose archive's own date changes."""
    mark = f"{archive}.{secrets.token_hex(8)}"
    with suppress(PermissionError):  # Another publisher stored it.
        storage.make_folder(mark)
        storage.remove(mark)


def _last_use(storage: Storage, folder: str) -> float:
    filesystem, path = storage.locate(folder)
    try:
        return float(filesystem.info(path).get("modification_time", math.inf))
    except FileNotFoundError:
        return math.inf


def _write_pack(settings: ClusterSettings, target: IO[bytes]) -> None:
    log.info("Storing the runtime on HDFS. Later jobs will find it there.")
    if settings.pack:
        with Path(settings.pack).open("rb") as source:
            shutil.copyfileobj(source, target, 1 << 20)
    else:
        pack.write_pack(target)


def _cached(storage: Storage, folder: str, name: str, write: Callable[[IO[bytes]], object]) -> str:
    """A file that is written once. YARN fails a job whose file is replaced, and renaming a folder never replaces."""
    url = f"{folder}/{name}"
    if not storage.exists(url):
        partial = f"{folder}.{secrets.token_hex(8)}"
        try:
            # Whatever the umask, a submitter who is not the publisher must read these. The root keeps others out.
            storage.make_folder(folder.rpartition("/")[0], 0o755)
            storage.make_folder(partial, 0o755)
            with storage.open_write(f"{partial}/{name}") as file:
                write(file)
            filesystem, path = storage.locate(f"{partial}/{name}")
            filesystem.chmod(path, 0o644)
            storage.rename(partial, folder)
        except OSError:
            if not storage.exists(url):
                raise
        finally:
            storage.remove(partial)
    return url
