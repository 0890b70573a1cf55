"""The Hadoop engine. A wave is a streaming job whose mapper is the runtime, or the reduces that stand by in one."""

import logging
import re
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from airflow_amr.engines import Engine, EngineSettings, SliceServices, Wave, WaveStatus
from airflow_amr.engines.hadoop import client, standby
from airflow_amr.engines.hadoop.client import (
    conf_dir,
    default_filesystem,
    home_folder,
    load_site,
    uses_kerberos,
    write_properties,
)
from airflow_amr.engines.hadoop.containers import (
    Batch,
    count_containers,
    count_standby_containers,
    encrypt_credentials,
    exclusion_marker,
    share_out,
)
from airflow_amr.engines.hadoop.follower import Follower, no_host_left, why_stuck
from airflow_amr.engines.hadoop.pack import ship, unused_packs
from airflow_amr.engines.hadoop.wave_properties import (
    chosen_properties,
    container_mb,
    eligible_nodes,
    encrypts_credentials,
    job_tag,
    standby_properties,
    wave_properties,
)
from airflow_amr.engines.hadoop.yarn import Application, Node, Yarn
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.storage import filesystems
from airflow_amr.storage.hadoop_site import UMASK

log = logging.getLogger(__name__)

_HDFS_CLIENT = ("dfs.", "fs.viewfs.", "hadoop.security.authentication", "hadoop.rpc.protection", UMASK)


class HadoopEngine(Engine):
    poll_seconds = 0.3
    runs_detached = slow_to_start = workers_keep_keys = True

    def __init__(self, settings: EngineSettings, services: SliceServices) -> None:
        super().__init__(settings, services)
        self._cluster, self._storage = settings.cluster, services.storage
        self._followers: dict[str, Follower] = {}
        self._never_started: dict[str, WaveStatus] = {}
        self._as_started: dict[str, Wave] = {}

    @cached_property
    def _site(self) -> dict[str, str]:
        return load_site(self._cluster)

    @cached_property
    def _yarn(self) -> Yarn:
        return Yarn(self._site, self._cluster.user or filesystems.login_user(), self._cluster.ca_bundle)

    @cached_property
    def _filesystem(self) -> str:
        return default_filesystem(self._cluster)

    @cached_property
    def _home_folder(self) -> str:
        return home_folder(self._cluster)

    def default_filesystem(self) -> str:
        return self._filesystem

    def working_folder(self) -> str:
        return self._home_folder

    def root(self) -> str:
        return self.locate(self.settings.root or "amr", self.working_folder())

    @cached_property
    def _shared_root(self) -> str:
        root = self.root()
        if filesystems.is_local(root):
            raise UsageError(
                f"The root folder {root} is on this machine, where the cluster's nodes cannot reach it. Set AMR_ROOT, "
                "or the connection's root, to a folder on HDFS."
            )
        if odd := re.search(r"[^\w/.@=+~-]", filesystems.split_origin(root)[1]):
            raise UsageError(
                f"Hadoop cannot ship files from a folder with {odd[0]!r} in its path. Choose another root folder."
            )
        return root

    def unused_files(self, days: float) -> list[str]:
        return unused_packs(self._storage, self.root(), days)

    def workers(self) -> frozenset[str]:
        hosts = frozenset(node.host for node in self._yarn.nodes())
        if not hosts:
            raise OutageError("No host is left for this job: the cluster has no running NodeManager.")
        return hosts

    def identity(self) -> str:
        root = self._shared_root
        if self._cluster.user:
            return self._cluster.user
        # With Kerberos only the NameNode knows the ticket's user, and this process submits with the same ticket.
        return self._storage.acting_user(root) if uses_kerberos(self._site) else filesystems.login_user()

    def submit(self, wave: Wave) -> None:
        if self._hand_to_standby(wave):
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
        if wave.likely_next:
            waiting = _as_standby(replace(wave, orders=wave.likely_next))
            chosen, nodes = self._placement(waiting)
            memory_mb = container_mb(waiting, chosen, self._site, nodes) if nodes else 0
            if containers := count_standby_containers(waiting.orders, wave.orders, _room(nodes, memory_mb)):
                reduces = self._batches(waiting, chosen, containers)
                properties |= standby_properties(waiting, properties, self._site, memory_mb)
        self._start(wave, batches, reduces, properties)

    def _hand_to_standby(self, wave: Wave) -> bool:
        """If the job's reduces stand by for just this wave, they take it. If not, they are ended to make room."""
        if not wave.orders[0].job.recipe.reducers:
            return False
        for application in self._yarn.applications(job_tag(wave.job_id)):
            if not (application.is_live and any(map(standby.is_tag, application.tags))):
                continue
            if standby.is_handed_over(self._storage, wave.orders):
                return False
            maps, reduces = (self._yarn.tasks(application, kind) for kind in ("m", "r"))
            is_waiting = reduces and not any(task.has_ended for task in reduces)
            if is_waiting and _suits_standby(wave) and _as_standby(wave).id in application.tags:
                standby.hand_over(self._storage, wave.orders)
                return True
            if maps and all(task.has_ended for task in maps):
                self._kill(application)
        return False

    def _started(self, wave: Wave) -> Wave:
        """The wave under the tag that YARN knows it by: its own id, or that of the standby that took it."""
        if wave.id not in self._as_started:
            has_own = not _suits_standby(wave) or self._yarn.applications(wave.id)
            if not (has_own or standby.is_handed_over(self._storage, wave.orders)):
                return wave  # it has not been submitted yet
            self._as_started[wave.id] = wave if has_own else _as_standby(wave)
        return self._as_started[wave.id]

    def _placement(self, wave: Wave) -> tuple[dict[str, str], list[Node]]:
        chosen = chosen_properties(wave, self._cluster.properties)
        return chosen, eligible_nodes(self._yarn.nodes(), wave, self._site | chosen)

    def _batches(self, wave: Wave, chosen: dict[str, str], containers: int) -> list[Batch]:
        hdfs = {name: value for name, value in (self._site | chosen).items() if name.startswith(_HDFS_CLIENT)}
        orders, encrypted = wave.orders, b""
        if encrypts_credentials(wave):
            encrypted = encrypt_credentials(self._credentials_key(wave), orders[0].credentials)
            orders = tuple(order.given({}) for order in orders)
        return [
            Batch(
                wave.id,
                tuple(share),
                self._cluster.node_key,
                hdfs,
                containers if standby.is_tag(wave.id) else 0,
                encrypted,
            )
            for share in share_out(orders, containers)
        ]

    def _credentials_key(self, wave: Wave) -> bytes:
        return self.services.secret_for(f"credentials {wave.id}")

    def _start(self, wave: Wave, batches: list[Batch], reduces: list[Batch], properties: dict[str, str]) -> None:
        (scratch := Path(self.settings.home, "submissions")).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            folder = Path(name)
            # In a file, since a command line is limited, and visible to every user of this machine.
            write_properties(folder / "wave.xml", properties)
            try:
                arguments = ship(self._storage, wave, batches, reduces, self._cluster, self._shared_root, folder)
            except PermissionError as error:
                raise UsageError(f"Cannot store the nodes' copy of airflow-amr in the root folder: {error}") from error
            except OSError as error:
                raise OutageError(f"Cannot store the nodes' copy of airflow-amr in the root folder: {error}") from error
            client.submit_streaming(self._cluster, ["-conf", "wave.xml", *arguments], folder)
        if not self.attach(wave):
            raise UsageError(
                "Hadoop took the job, but YARN has no record of it. "
                f"Set mapreduce.framework.name to yarn in {conf_dir(self._cluster)}."
            )

    def attach(self, wave: Wave) -> bool:
        return bool(self._yarn.applications(self._started(wave).id))

    def poll(self, wave: Wave) -> WaveStatus:
        if wave.id in self._never_started:
            return self._never_started[wave.id]
        wave = self._started(wave)
        if wave.id not in self._followers:
            chosen = chosen_properties(wave, self._cluster.properties)
            self._followers[wave.id] = Follower(
                wave,
                self._yarn,
                self._storage,
                self._credentials_key(wave) if encrypts_credentials(wave) else None,
                lambda application: why_stuck(wave, application, self._yarn, chosen, self._site),
                self._kill,
            )
        return self._followers[wave.id].poll()

    def keep_off(self, wave: Wave, workers: frozenset[str]) -> None:
        for worker in workers:
            self._storage.make_folder(exclusion_marker(wave.orders[0].job.work, self._started(wave).id, worker))

    def kill(self, job_id: str) -> None:
        for application in self._yarn.applications(job_tag(job_id)):
            waves = [tag for tag in application.tags if tag in self._followers or standby.is_tag(tag)]
            # One whose tasks have all ended is only writing its history, which its user may want to read.
            is_ending = waves and all(tag in self._followers and self._followers[tag].done for tag in waves)
            if application.is_live and not is_ending:
                self._kill(application)

    def _kill(self, application: Application) -> None:
        log.info("Killing %s.", application.id)
        try:
            self._yarn.kill(application)
        except UsageError:  # Many clusters take only questions over HTTP.
            client.kill_job(self._cluster, application.job, Path(tempfile.gettempdir()))
        self._clear_staging(application)

    def _clear_staging(self, application: Application) -> None:
        """A killed master leaves its staging folder, with the orders in it. Only the submitter may remove that."""
        base = self._site.get("yarn.app.mapreduce.am.staging-dir", "/tmp/hadoop-yarn/staging")
        base = self._filesystem + base if base.startswith("/") else base
        with suppress(OSError, UsageError):
            self._storage.remove(f"{base}/{application.user}/.staging/{application.job}")


def _suits_standby(wave: Wave) -> bool:
    """Whether it is the first attempt at every reduce, which is what a standby was shipped."""
    orders = wave.orders
    is_all = len(orders) == orders[0].job.recipe.reducers
    return is_all and not wave.on and not any(order.split or order.number for order in orders)


def _as_standby(wave: Wave) -> Wave:
    return replace(wave, id=standby.tag(wave.job_id, wave.avoid), likely_next=())


def _room(nodes: list[Node], memory_mb: int) -> int:
    return sum(node.memory_mb // memory_mb for node in nodes)
