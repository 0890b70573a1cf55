"""The Hadoop properties of a wave's streaming job, and the nodes that can take it."""

import re
from collections.abc import Mapping, Sequence

from airflow_amr.engines import Wave
from airflow_amr.engines.hadoop.containers import MAX_STATUS_CHARACTERS
from airflow_amr.engines.hadoop.yarn import Node
from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import placeholder

WAVE_TAG = "amr-wave"

# These describe the user's computation, which is the runtime's to carry out. Applied to a wave they would break it.
_COMPUTATION = re.compile(
    r"""(stream|amr|textinputformat)\.
    | mapreduce\.(input|output|partition|fieldsel|aggregate|fileoutputcommitter|framework|(map|reduce)\.output)\.
    | mapreduce\.(task\.timeout|job\.(maps|reduces|jar|cache\..*))$
    | mapred(uce)?\..*\.class$
    | fs\.defaultFS$""",
    re.VERBOSE,
)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_PER_STAGE = re.compile(
    r"mapreduce\.(map|reduce)\.(memory\.mb|cpu\.vcores|resource\..*|node-label-expression|speculative|env.*)"
)
_PROGRAM_MB = 1024
_MASTER_EXTRA_MB = 256  # what a master's JVM takes beyond a task's
_MAX_MASTER_HOSTS = 50


def job_tag(job_id: str) -> str:
    return f"amr-{job_id}"


def chosen_properties(wave: Wave, slice_properties: Mapping[str, str]) -> dict[str, str]:
    """What the slice and the job ask of Hadoop. A wave of its own is all maps to Hadoop, so reduces use those names."""
    chosen = dict(slice_properties) | {
        name: _without_credentials(wave, value) if name.endswith("opts") else value
        for name, value in wave.properties.items()
        if not _COMPUTATION.match(name) and not _NOT_XML.search(name + value)
    }
    if _stage(wave) == "map":
        return chosen
    shared = {name: value for name, value in chosen.items() if not _PER_STAGE.fullmatch(name)}
    matches = filter(None, map(_PER_STAGE.fullmatch, chosen))
    return shared | {f"mapreduce.map.{match[2]}": chosen[match[0]] for match in matches if match[1] == "reduce"}


def _without_credentials(wave: Wave, options: str) -> str:
    """A job's configuration goes to excluded hosts and stays in its history, so such an option is left out."""
    placeholders = [placeholder(name) for name in wave.orders[0].job.recipe.credentials]
    return _SHELL_WORD.sub(lambda word: "" if any(each in word[0] for each in placeholders) else word[0], options)


def encrypts_credentials(wave: Wave) -> bool:
    return bool(wave.avoid and wave.orders[0].job.recipe.credentials)


def _stage(wave: Wave) -> str:
    return "map" if any(order.split for order in wave.orders) else "reduce"


def eligible_nodes(nodes: Sequence[Node], wave: Wave, properties: Mapping[str, str]) -> list[Node]:
    """The nodes of the job's partition that are not excluded. A queue's own default partition is not known here."""
    label = properties.get("mapreduce.map.node-label-expression") or properties.get(
        "mapreduce.job.node-label-expression", ""
    )
    partition = [node for node in nodes if node.label == label] or ([] if label else nodes)
    return [node for node in partition if node.host not in wave.avoid and wave.on in ("", node.host)]


def container_mb(wave: Wave, chosen: Mapping[str, str], site: Mapping[str, str], nodes: Sequence[Node]) -> int:
    """What was asked for, or else the site's usual container with room for the runtime's sort as well."""
    most = _most_mb(site, nodes)
    asked = _number(chosen, "mapreduce.map.memory.mb", -1)
    if asked > most:
        raise UsageError(
            f"The job asks for containers of {asked} MB, and this cluster gives {most} MB at most. Ask for less memory."
        )
    if asked > 0:
        return asked
    usual = max(_number(site, f"mapreduce.{_stage(wave)}.memory.mb", -1), _PROGRAM_MB)
    return min(usual + (wave.orders[0].job.recipe.sort_bytes >> 20), most)


def master_mb(task_mb: int, site: Mapping[str, str], nodes: Sequence[Node]) -> int:
    """For a master that runs the task in its own container."""
    return min(task_mb + _MASTER_EXTRA_MB, _most_mb(site, nodes))


def _most_mb(site: Mapping[str, str], nodes: Sequence[Node]) -> int:
    return min(_number(site, "yarn.scheduler.maximum-allocation-mb", 1 << 30), max(node.memory_mb for node in nodes))


def wave_properties(
    wave: Wave, chosen: Mapping[str, str], site: Mapping[str, str], nodes: Sequence[Node], memory_mb: int
) -> dict[str, str]:
    known = {**site, **chosen}
    heartbeat = "yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms"
    master_options = known.get("yarn.app.mapreduce.am.command-opts", "-Xmx1024m")
    task_options = known.get("mapreduce.map.java.opts") or known.get("mapred.child.java.opts", "")
    properties = {
        **chosen,
        heartbeat: known.get(heartbeat, "200"),
        "yarn.app.mapreduce.am.command-opts": _quick_start(
            master_options, known.get("yarn.app.mapreduce.am.admin-command-opts", "")
        ),
        "mapreduce.map.java.opts": _quick_start(task_options, known.get("mapreduce.admin.map.child.java.opts", "")),
        "mapreduce.job.name": wave.name or wave.id,
        "mapreduce.job.tags": ",".join(
            filter(None, [wave.id, job_tag(wave.job_id), WAVE_TAG, known.get("mapreduce.job.tags")])
        ),
        "mapreduce.map.memory.mb": str(memory_mb),
        "mapreduce.input.lineinputformat.linespermap": "1",
        "mapreduce.task.max.status.length": str(MAX_STATUS_CHARACTERS),
        # One container that cannot be run must not take the others with it.
        "mapreduce.map.failures.maxpercent": "100",
        # Tasks must not run in the master, which is trusted to say where they ran.
        "mapreduce.job.ubertask.enable": "false",
        # The work folder may be gone by the time that Hadoop commits, and must stay gone.
        "mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
        "stream.non.zero.exit.is.failure": "true",
    }
    if wave.avoid or wave.on:
        roomiest = sorted(nodes, key=lambda node: -node.free_mb)[:_MAX_MASTER_HOSTS]
        properties["mapreduce.job.am.strict-locality"] = ",".join(f"{node.rack}/{node.host}" for node in roomiest)
    if encrypts_credentials(wave):
        # A task shows the status of one attempt, so a second one's request for the key would go unseen.
        properties |= {f"mapreduce.{stage}.speculative": "false" for stage in ("map", "reduce")}
        properties["mapreduce.task.progress-report.interval"] = "500"
    if wave.on:
        properties |= _in_master_properties(known, nodes[0], master_mb(memory_mb, site, nodes))
    elif wave.avoid:
        properties |= {
            # With these, an excluded host costs one attempt, which `node.sh` fails, and then gets no more.
            "yarn.app.mapreduce.am.job.node-blacklisting.enable": "true",
            "yarn.app.mapreduce.am.job.node-blacklisting.ignore-threshold-node-percent": "-1",
            "mapreduce.job.maxtaskfailures.per.tracker": "1",
            "mapreduce.map.maxattempts": str(_number(known, "mapreduce.map.maxattempts", 4) + 2 * len(wave.avoid)),
        }
    return properties


def _in_master_properties(known: Mapping[str, str], node: Node, memory_mb: int) -> dict[str, str]:
    """Only a master can be placed on a chosen host. So it runs the task itself, with the task's resources."""
    master, task = "yarn.app.mapreduce.am.", "mapreduce.map."
    inherited = {
        master + name.removeprefix(task): value
        for name, value in known.items()
        if name.startswith((f"{task}resource.", f"{task}env."))
    }
    variables = (known.get(f"{master}env"), known.get(f"{task}env") or known.get("mapred.child.env"))
    labels = ("mapreduce.job.node-label-expression", "mapreduce.job.am.node-label-expression")
    return {
        **inherited,
        **(dict.fromkeys(labels, node.label) if node.label else {}),
        f"{master}env": ",".join(filter(None, variables)),
        f"{master}resource.mb": str(memory_mb),
        f"{master}resource.cpu-vcores": known.get(f"{task}cpu.vcores", "1"),
        "mapreduce.job.ubertask.enable": "true",
        "mapreduce.job.ubertask.maxmaps": "1",
        # The ResourceManager's record of the master's host then covers all that the application ever ran.
        "mapreduce.am.max-attempts": "1",
    }


def standby_properties(
    standby: Wave, properties: Mapping[str, str], site: Mapping[str, str], memory_mb: int
) -> dict[str, str]:
    """What to add to the properties of a wave whose reduces stand by. Hadoop's shuffle carries just a key for each."""
    known = {**site, **properties}
    options = known.get("mapreduce.reduce.java.opts") or known.get("mapred.child.java.opts", "")
    return {
        "mapreduce.job.tags": f"{standby.id},{properties['mapreduce.job.tags']}",
        "mapreduce.reduce.java.opts": _quick_start(options, known.get("mapreduce.admin.reduce.child.java.opts", "")),
        "mapreduce.reduce.memory.mb": str(memory_mb),
        "mapreduce.reduce.failures.maxpercent": "100",
        "mapreduce.reduce.maxattempts": str(_number(known, "mapreduce.reduce.maxattempts", 4) + 2 * len(standby.avoid)),
        "mapreduce.job.reduce.slowstart.completedmaps": "1",
        "mapreduce.task.io.sort.mb": "1",
        "mapreduce.map.output.compress": "false",
    }


def _quick_start(options: str, admin_options: str) -> str:
    """JVM options for a process that does little but start. Naming a second garbage collector would be fatal."""
    has_collector = re.search(r"-XX:\+Use\w+GC\b", f"{options} {admin_options}")
    return f"-XX:TieredStopAtLevel=1 {'' if has_collector else '-XX:+UseSerialGC '}{options}".strip()


def _number(properties: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(properties.get(name, default))
    except ValueError:
        raise UsageError(f"{name} must be a whole number, not {properties[name]!r}.") from None
