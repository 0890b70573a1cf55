"""The cluster's jars, configuration and commands."""

import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from airflow_amr.engines.hadoop.client import write_properties
from tools.cluster.layout import NODES, Layout

_LAUNCHER = """\
#!/bin/sh
# Stands in for Hadoop's shell scripts, which Maven does not carry.
command=$1
shift
case $command in
  fs) class=org.apache.hadoop.fs.FsShell ;;
  jar) class=org.apache.hadoop.util.RunJar ;;
  job) class=org.apache.hadoop.mapred.JobClient ;;
  streaming) class=org.apache.hadoop.streaming.HadoopStreaming ;;
  *) class=$command ;;
esac
conf={conf}
exec {java} $HADOOP_CLIENT_OPTS -cp "${{HADOOP_CONF_DIR:-$conf}}":{jars} "$class" "$@"
"""

_LOGGING = """\
log4j.rootLogger=INFO,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.target=System.err
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d{ISO8601} %p %c{2}: %m%n
log4j.logger.org.apache.hadoop.hdfs.server.namenode.FSNamesystem.audit=WARN
log4j.logger.org.apache.hadoop.yarn.server.webproxy=WARN
"""


def install(layout: Layout) -> None:
    if not layout.lib.exists():
        _resolve_jars(layout)
    _configure(layout)
    launcher = _LAUNCHER.format(
        java=shlex.join([str(layout.java), *layout.java_flags]),
        conf=shlex.quote(str(layout.conf)),
        jars=shlex.quote(f"{layout.lib}/*"),
    )
    layout.hadoop.parent.mkdir(exist_ok=True)
    for command in (layout.hadoop, layout.hadoop.with_name("mapred")):
        command.write_text(launcher)
        command.chmod(0o755)


def _resolve_jars(layout: Layout) -> None:
    if not shutil.which("mvn"):
        raise SystemExit("Maven resolves Hadoop's jars, and there is no `mvn` on PATH.")
    partial = layout.home / "lib.partial"
    partial.mkdir(parents=True, exist_ok=True)
    pom = shutil.copy(Path(__file__).with_name("pom.xml"), layout.home)
    goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}", "-DincludeScope=runtime"]
    subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", pom, *goal], check=True)
    partial.rename(layout.lib)


def _configure(layout: Layout) -> None:
    for page in ("hdfs", "datanode", "static"):  # HDFS's servers want these folders, which its jar lacks.
        (layout.conf / "webapps" / page).mkdir(parents=True, exist_ok=True)
    sites = _sites(layout)
    for name, properties in sites.items():
        write_properties(layout.conf / f"{name}.xml", properties)
    hosts = [f"127.0.0.1 localhost {socket.gethostname()}"]
    for number, node in enumerate(NODES, start=1):
        hosts.append(f"127.0.1.{number} {node}")
        own = {
            "yarn.nodemanager.hostname": node,
            "yarn.nodemanager.address": f"{node}:8041",
            "yarn.nodemanager.local-dirs": str(layout.data / node),
            "yarn.nodemanager.log-dirs": str(layout.logs / node),
        }
        shuffle = {"mapreduce.shuffle.port": str(13560 + number)}
        (layout.conf / node).mkdir(exist_ok=True)
        write_properties(layout.conf / node / "yarn-site.xml", sites["yarn-site"] | own)
        write_properties(layout.conf / node / "mapred-site.xml", sites["mapred-site"] | shuffle)
    (layout.conf / "hosts").write_text("".join(f"{line}\n" for line in hosts))
    (layout.conf / "log4j.properties").write_text(_LOGGING)


def _sites(layout: Layout) -> dict[str, dict[str, str]]:
    master, flags, classpath = layout.master, " ".join(layout.java_flags), f"{layout.conf},{layout.lib}/*"
    return {
        "core-site": {"fs.defaultFS": f"hdfs://{master}:8020", "hadoop.tmp.dir": str(layout.data)},
        "hdfs-site": {
            "dfs.replication": "1",
            "dfs.namenode.http-address": f"{master}:9870",
            "dfs.namenode.safemode.extension": "0",
            "dfs.datanode.hostname": master,
            "dfs.datanode.address": f"{master}:9866",
            "dfs.datanode.http.address": f"{master}:9864",
            "dfs.datanode.ipc.address": f"{master}:9867",
        },
        "yarn-site": {
            "yarn.resourcemanager.hostname": master,
            "yarn.application.classpath": classpath,
            "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": "200",
            "yarn.nm.liveness-monitor.expiry-interval-ms": "15000",
            "yarn.scheduler.minimum-allocation-mb": "256",
            "yarn.scheduler.maximum-allocation-mb": "2048",
            "yarn.nodemanager.resource.memory-mb": "2048",
            "yarn.nodemanager.vmem-check-enabled": "false",
            "yarn.nodemanager.aux-services": "mapreduce_shuffle",
            "yarn.nodemanager.localizer.cache.target-size-mb": "1024",
            "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": "100",
        },
        "capacity-scheduler": {
            "yarn.scheduler.capacity.root.queues": "default,reports",
            "yarn.scheduler.capacity.root.default.capacity": "50",
            "yarn.scheduler.capacity.root.default.user-limit-factor": "2",
            "yarn.scheduler.capacity.root.reports.capacity": "50",
            "yarn.scheduler.capacity.root.reports.user-limit-factor": "2",
            "yarn.scheduler.capacity.maximum-am-resource-percent": "0.6",
            "yarn.scheduler.capacity.node-locality-delay": "-1",
        },
        "mapred-site": {
            "mapreduce.framework.name": "yarn",
            "mapreduce.application.classpath": classpath,
            "mapreduce.jobhistory.address": f"{master}:10020",
            "mapreduce.jobhistory.admin.address": f"{master}:10033",
            "mapreduce.jobhistory.webapp.address": f"{master}:19888",
            "mapreduce.admin.map.child.java.opts": flags,
            "mapreduce.admin.reduce.child.java.opts": flags,
            "yarn.app.mapreduce.am.admin-command-opts": flags,
            "yarn.app.mapreduce.am.command-opts": "-Xmx256m",
            "yarn.app.mapreduce.am.resource.mb": "512",
            "yarn.app.mapreduce.am.staging-dir": "/tmp/staging",
        },
    }
