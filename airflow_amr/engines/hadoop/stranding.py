"""The ways in which Hadoop would keep a wave waiting for ever."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from airflow_amr.engines.base import Wave
from airflow_amr.engines.hadoop.properties import WAVE_TAG, container_mb, eligible_nodes, master_mb
from airflow_amr.engines.hadoop.yarn import Application, Node, Yarn

_MOST_QUEUED_MINUTES = 10
"""For a wave on one host that has the memory, but is held up by something else, such as cores or its queue."""


def why_stranded(
    wave: Wave, application: Application, yarn: Yarn, chosen: Mapping[str, str], site: Mapping[str, str]
) -> str | None:
    """None if the wave can get on, even if only once other jobs have."""
    eligible = eligible_nodes(yarn.nodes(), wave, {**site, **chosen})
    if wave.on:
        return _why_not_placed(wave, application, eligible, chosen, site)
    # Without barred hosts, Hadoop ignores a blacklist that has grown too long.
    blacklist = yarn.blacklist(application) if wave.avoid else set()
    usable = [node for node in eligible if node.host not in blacklist]
    if not usable:
        return no_host_left(wave, [node.host for node in eligible])
    if not application.is_waiting_for_room:
        return None
    needed_mb = container_mb(wave, chosen, site, eligible)
    if any(node.free_mb >= needed_mb for node in usable) or not must_yield(application, usable, yarn.running_jobs()):
        return None
    hosts = ", ".join(sorted(node.host for node in usable))
    return f"No host has room for a container of {needed_mb} MB: masters that wait for room have filled {hosts}."


def _why_not_placed(
    wave: Wave, application: Application, nodes: Sequence[Node], chosen: Mapping[str, str], site: Mapping[str, str]
) -> str | None:
    """For a wave on one host, which gives up rather than wait for whatever fills that host."""
    if not nodes:
        return no_host_left(wave)
    if application.running_containers > 0:
        return None
    needed_mb = master_mb(container_mb(wave, chosen, site, nodes), site, nodes)
    if all(node.free_mb < needed_mb for node in nodes):
        return f"{wave.on} has no room for a container of {needed_mb} MB, since other applications have filled it."
    if time.time() - application.started_time / 1000 > _MOST_QUEUED_MINUTES * 60:
        return f"YARN started nothing on {wave.on} in {_MOST_QUEUED_MINUTES} minutes. {application.diagnostics}".strip()
    return None


def must_yield(application: Application, nodes: Sequence[Node], running: Sequence[Application]) -> bool:
    """Whether the nodes hold nothing but idle masters, and this is the youngest wave among them."""
    hosts = {node.host for node in nodes}
    idle = [
        each
        for each in running
        if each.is_waiting_for_room and (each.master_host in hosts or each.id == application.id)
    ]
    masters = Counter(each.master_host for each in idle)
    waves = [each.id for each in idle if WAVE_TAG in each.application_tags.split(",")]
    return all(node.num_containers <= masters[node.host] for node in nodes) and waves[-1:] == [application.id]


def no_host_left(wave: Wave, failing: Collection[str] = ()) -> str:
    if wave.on:
        return f"{wave.on} has no running NodeManager that this job may use."
    causes = [("Barred", wave.avoid), ("Containers failed on", failing)]
    named = "".join(f" {cause}: {', '.join(sorted(hosts))}." for cause, hosts in causes if hosts)
    return f"No host is left for this job.{named} No other NodeManager that it may use is running."
