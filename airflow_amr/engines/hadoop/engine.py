"""The Hadoop engine. A wave is a streaming job whose mapper is the runtime, or the reduces that stand by in one."""

import logging
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from airflow_amr.engines.base import Wave, WaveStatus
from airflow_amr.engines.hadoop import client, conf, standby
from airflow_amr.engines.hadoop.batch import Batch, barring_mark, count_containers, count_standby_containers, share_out
from airflow_amr.engines.hadoop.credentials import encrypt_credentials
from airflow_amr.engines.hadoop.follower import Follower
from airflow_amr.engines.hadoop.properties import (
    chosen_properties,
    container_mb,
    eligible_nodes,
    encrypts_credentials,
    standby_properties,
    wave_properties,
)
from airflow_amr.engines.hadoop.shipping import ship
from airflow_amr.engines.hadoop.stranding import no_host_left, why_stranded
from airflow_amr.engines.hadoop.yarn import Application, Node, Yarn
from airflow_amr.model.cluster import UMASK, ClusterSettings
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.storage import filesystems
from airflow_amr.storage.filesystems import Storage

log = logging.getLogger(__name__)

_HDFS_CLIENT = ("dfs.", "fs.viewfs.", "hadoop.security.authentication", "hadoop.rpc.protection", UMASK)


class HadoopEngine:
    poll_seconds = 0.3

    def __init__(
        self, storage: Storage, settings: ClusterSettings, root: str, scratch: Path, secret_for: Callable[[str], bytes]
    ) -> None:
        """`secret_for` gives 32 bytes for a label, the same in every process of the slice and known to no node."""
        if filesystems.is_local(root):
            raise UsageError(f"The slice's root {root} is on this machine, where nodes cannot reach it. Use HDFS.")
        if odd := re.search(r"[^\w/.@=+~-]", filesystems.split_origin(root)[1]):
            raise UsageError(
                f"Hadoop cannot ship files from a folder with {odd[0]!r} in its path. Choose another root."
            )
        self._storage, self._settings, self._root, self._scratch = storage, settings, root, scratch
        self._secret_for, self._site = secret_for, conf.load(settings)
        self._yarn = Yarn(self._site, settings.user or filesystems.login_user(), settings.ca_bundle)
        self._followers: dict[str, Follower] = {}
        self._never_started: dict[str, WaveStatus] = {}

    def workers(self) -> frozenset[str]:
        hosts = frozenset(node.host for node in self._yarn.nodes())
        if not hosts:
            raise OutageError("No host is left for this job: the cluster has no running NodeManager.")
        return hosts

    def identity(self) -> str:
        if self._settings.user:
            return self._settings.user
        if conf.uses_kerberos(self._site):
            # Only the NameNode knows the ticket's user, and this process submits with the same ticket.
            return self._storage.acting_user(self._root)
        return filesystems.login_user()

    def submit(self, wave: Wave) -> None:
        if wave.is_standby:
            standby.hand_over(self._storage, wave.orders)
            return
        chosen, nodes = self._placement(wave)
        if not nodes and wave.on:
            self._never_started[wave.id] = WaveStatus((), done=True, reason=no_host_left(wave))
            return
        if not nodes:
            raise OutageError(no_host_left(wave))
        memory_mb = container_mb(wave, chosen, self._site, nodes)
        batches = self._batches(wave, chosen, count_containers(wave.orders, _room(nodes, memory_mb)))
        properties = wave_properties(wave, chosen, self._site, nodes, memory_mb)
        reduces: list[Batch] = []
        if wave.standby:
            chosen, nodes = self._placement(wave.standby)
            memory_mb = container_mb(wave.standby, chosen, self._site, nodes) if nodes else 0
            if containers := count_standby_containers(wave.standby.orders, wave.orders, _room(nodes, memory_mb)):
                reduces = self._batches(wave.standby, chosen, containers)
                properties |= standby_properties(wave.standby, properties, self._site, memory_mb)
        self._start(wave, batches, reduces, properties)

    def _placement(self, wave: Wave) -> tuple[dict[str, str], list[Node]]:
        chosen = chosen_properties(wave, self._settings.properties)
        return chosen, eligible_nodes(self._yarn.nodes(), wave, self._site | chosen)

    def _batches(self, wave: Wave, chosen: dict[str, str], containers: int) -> list[Batch]:
        hdfs = {name: value for name, value in (self._site | chosen).items() if name.startswith(_HDFS_CLIENT)}
        orders, encrypted = wave.orders, b""
        if encrypts_credentials(wave):
            encrypted = encrypt_credentials(self._credentials_key(wave), orders[0].credentials)
            orders = tuple(order.given({}) for order in orders)
        return [
            Batch(wave.id, tuple(share), self._settings.node_key, hdfs, containers if wave.is_standby else 0, encrypted)
            for share in share_out(orders, containers)
        ]

    def _credentials_key(self, wave: Wave) -> bytes:
        return self._secret_for(f"credentials {wave.id}")

    def _start(self, wave: Wave, batches: list[Batch], reduces: list[Batch], properties: dict[str, str]) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            folder = Path(name)
            # In a file, since a command line is limited, and visible to every user of this machine.
            conf.write_properties(folder / "wave.xml", properties)
            try:
                arguments = ship(self._storage, wave, batches, reduces, self._settings, self._root, folder)
            except PermissionError as error:
                raise UsageError(f"Cannot store the runtime in the slice's root: {error}") from error
            except OSError as error:
                raise OutageError(f"Cannot store the runtime in the slice's root: {error}") from error
            client.submit_streaming(self._settings, ["-conf", "wave.xml", *arguments], folder)
        if not self.attach(wave):
            raise UsageError(
                "Hadoop took the job, but YARN has no trace of it. "
                f"Set mapreduce.framework.name to yarn in {conf.conf_dir(self._settings)}."
            )

    def attach(self, wave: Wave) -> bool:
        """A wave's id is its application's tag."""
        return bool(self._yarn.applications(wave.id)) and (
            not wave.is_standby or standby.is_handed_over(self._storage, wave.orders)
        )

    def stands_by(self, wave_id: str) -> bool:
        live = [application for application in self._yarn.applications(wave_id) if application.is_live]
        reduces = self._yarn.tasks(live[0], "r") if live else []
        return bool(reduces) and not any(task.has_ended for task in reduces)

    def poll(self, wave: Wave) -> WaveStatus:
        if wave.id in self._never_started:
            return self._never_started[wave.id]
        if wave.id not in self._followers:
            chosen = chosen_properties(wave, self._settings.properties)
            self._followers[wave.id] = Follower(
                wave,
                self._yarn,
                self._storage,
                self._credentials_key(wave) if encrypts_credentials(wave) else None,
                lambda application: why_stranded(wave, application, self._yarn, chosen, self._site),
                lambda: self.kill(wave.id),
            )
        return self._followers[wave.id].poll()

    def keep_off(self, wave: Wave, workers: frozenset[str]) -> None:
        for worker in workers:
            self._storage.make_folder(barring_mark(wave.orders[0].job.work, wave.id, worker))

    def kill(self, wave_id: str) -> None:
        if wave_id in self._followers and self._followers[wave_id].done:
            return  # Its master may still be writing the history that a later process would attach to.
        for application in self._yarn.applications(wave_id):
            if application.is_live:
                log.info("Killing %s.", application.id)
                try:
                    self._yarn.kill(application)
                except UsageError:  # Many clusters take only questions over HTTP.
                    client.kill_job(self._settings, application.job, Path(tempfile.gettempdir()))
                self._clear_staging(application)

    def _clear_staging(self, application: Application) -> None:
        """A killed master leaves its staging folder, with the orders in it. Only the submitter may remove that."""
        base = self._site.get("yarn.app.mapreduce.am.staging-dir", "/tmp/hadoop-yarn/staging")
        base = conf.default_filesystem(self._settings) + base if base.startswith("/") else base
        with suppress(OSError, UsageError):
            self._storage.remove(f"{base}/{application.user}/.staging/{application.job}")


def _room(nodes: list[Node], memory_mb: int) -> int:
    return sum(node.memory_mb // memory_mb for node in nodes)
