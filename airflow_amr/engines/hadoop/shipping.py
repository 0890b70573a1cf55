"""Getting a wave's files to the nodes.

The pack and the list of containers are cached in the slice's root, which only the publisher can write. Orders go
through Hadoop's staging folder. Nothing that a node runs comes from a work folder.
"""

import logging
import secrets
import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import msgspec

from airflow_amr.engines.base import Wave
from airflow_amr.engines.hadoop import pack
from airflow_amr.engines.hadoop.batch import BATCHES_FILE, Batch
from airflow_amr.model.cluster import ClusterSettings
from airflow_amr.storage import filesystems

log = logging.getLogger(__name__)


def ship(wave: Wave, batches: Sequence[Batch], settings: ClusterSettings, root: str, folder: Path) -> list[str]:
    """Put the files in place, the local ones in `folder`, and return the streaming arguments that name them."""
    label = pack.read_label(Path(settings.pack)) if settings.pack else pack.own_label()
    archive = _cached(f"{root}/cluster/pack-{label.digest}", "pack.tar", lambda file: _write_pack(settings, file))
    lines = _cached(f"{root}/cluster/lines-{len(batches)}", "lines", lambda file: file.write(b"-\n" * len(batches)))
    with zipfile.ZipFile(folder / BATCHES_FILE, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for number, batch in enumerate(batches):
            file.writestr(str(number), msgspec.json.encode(batch))
    (folder / "barred").write_text("".join(f"{host}\n" for host in sorted(wave.avoid)))
    shutil.copy(Path(__file__).with_name("node.sh"), folder)
    return [
        *("-files", f"{BATCHES_FILE},barred,node.sh"),
        *("-archives", f"{archive}#pack"),
        *("-input", lines),
        *("-inputformat", "org.apache.hadoop.mapred.lib.NLineInputFormat"),
        *("-output", f"{wave.orders[0].job.work}/wave-{wave.id}"),
        *("-outputformat", "org.apache.hadoop.mapred.lib.NullOutputFormat"),
        *("-mapper", f'/bin/sh node.sh "{settings.python or label.python}"'),
        *("-numReduceTasks", "0"),
    ]


def _write_pack(settings: ClusterSettings, target: IO[bytes]) -> None:
    log.info("Storing the runtime on HDFS. Later jobs will find it there.")
    if settings.pack:
        with Path(settings.pack).open("rb") as source:
            shutil.copyfileobj(source, target, 1 << 20)
    else:
        pack.write_pack(target)


def _cached(folder: str, name: str, write: Callable[[IO[bytes]], object]) -> str:
    """A file that is written once. YARN fails a job whose file is replaced, and renaming a folder never replaces."""
    url = f"{folder}/{name}"
    if not filesystems.exists(url):
        partial = f"{folder}.{secrets.token_hex(8)}"
        try:
            filesystems.make_folder(partial)
            with filesystems.open_write(f"{partial}/{name}") as file:
                write(file)
            filesystems.rename(partial, folder)
        except OSError:
            if not filesystems.exists(url):
                raise
        finally:
            filesystems.remove(partial)
    return url
