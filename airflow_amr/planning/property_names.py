"""The names of Hadoop's job properties."""

import re

OLD_NAMES = {
    "fs.default.name": "fs.defaultFS",
    "key.value.separator.in.input.line": "mapreduce.input.keyvaluelinerecordreader.key.value.separator",
    "map.output.key.field.separator": "mapreduce.map.output.key.field.separator",
    "map.output.key.value.fields.spec": "mapreduce.fieldsel.map.output.key.value.fields.spec",
    "reduce.output.key.value.fields.spec": "mapreduce.fieldsel.reduce.output.key.value.fields.spec",
    "io.sort.factor": "mapreduce.task.io.sort.factor",
    "io.sort.mb": "mapreduce.task.io.sort.mb",
    "mapred.cache.archives": "mapreduce.job.cache.archives",
    "mapred.cache.files": "mapreduce.job.cache.files",
    "mapred.compress.map.output": "mapreduce.map.output.compress",
    "mapred.data.field.separator": "mapreduce.fieldsel.data.field.separator",
    "mapred.input.dir": "mapreduce.input.fileinputformat.inputdir",
    "mapred.input.dir.recursive": "mapreduce.input.fileinputformat.input.dir.recursive",
    "mapred.input.pathFilter.class": "mapreduce.input.pathFilter.class",
    "mapred.job.map.memory.mb": "mapreduce.map.memory.mb",
    "mapred.job.name": "mapreduce.job.name",
    "mapred.job.priority": "mapreduce.job.priority",
    "mapred.job.queue.name": "mapreduce.job.queuename",
    "mapred.job.reduce.memory.mb": "mapreduce.reduce.memory.mb",
    "mapred.line.input.format.linespermap": "mapreduce.input.lineinputformat.linespermap",
    "mapred.linerecordreader.maxlength": "mapreduce.input.linerecordreader.line.maxlength",
    "mapred.map.child.env": "mapreduce.map.env",
    "mapred.map.child.java.opts": "mapreduce.map.java.opts",
    "mapred.map.max.attempts": "mapreduce.map.maxattempts",
    "mapred.map.output.compression.codec": "mapreduce.map.output.compress.codec",
    "mapred.map.tasks": "mapreduce.job.maps",
    "mapred.map.tasks.speculative.execution": "mapreduce.map.speculative",
    "mapred.mapoutput.key.class": "mapreduce.map.output.key.class",
    "mapred.mapoutput.value.class": "mapreduce.map.output.value.class",
    "mapred.max.map.failures.percent": "mapreduce.map.failures.maxpercent",
    "mapred.max.reduce.failures.percent": "mapreduce.reduce.failures.maxpercent",
    "mapred.max.split.size": "mapreduce.input.fileinputformat.split.maxsize",
    "mapred.min.split.size": "mapreduce.input.fileinputformat.split.minsize",
    "mapred.output.compress": "mapreduce.output.fileoutputformat.compress",
    "mapred.output.compression.codec": "mapreduce.output.fileoutputformat.compress.codec",
    "mapred.output.compression.type": "mapreduce.output.fileoutputformat.compress.type",
    "mapred.output.dir": "mapreduce.output.fileoutputformat.outputdir",
    "mapred.output.key.class": "mapreduce.job.output.key.class",
    "mapred.output.key.comparator.class": "mapreduce.job.output.key.comparator.class",
    "mapred.output.value.class": "mapreduce.job.output.value.class",
    "mapred.output.value.groupfn.class": "mapreduce.job.output.group.comparator.class",
    "mapred.reduce.child.env": "mapreduce.reduce.env",
    "mapred.reduce.child.java.opts": "mapreduce.reduce.java.opts",
    "mapred.reduce.max.attempts": "mapreduce.reduce.maxattempts",
    "mapred.reduce.slowstart.completed.maps": "mapreduce.job.reduce.slowstart.completedmaps",
    "mapred.reduce.tasks": "mapreduce.job.reduces",
    "mapred.reduce.tasks.speculative.execution": "mapreduce.reduce.speculative",
    "mapred.task.timeout": "mapreduce.task.timeout",
    "mapred.text.key.comparator.options": "mapreduce.partition.keycomparator.options",
    "mapred.text.key.partitioner.options": "mapreduce.partition.keypartitioner.options",
    "mapred.textoutputformat.separator": "mapreduce.output.textoutputformat.separator",
}

KNOWN_NAMES = frozenset(
    (
        *OLD_NAMES,
        *OLD_NAMES.values(),
        *(
            name.format(stage)
            for stage in ("map", "reduce")
            for name in (
                "mapreduce.{}.cpu.vcores",
                "mapreduce.{}.log.level",
                "mapreduce.{}.node-label-expression",
                "mapreduce.job.running.{}.limit",
                "mapreduce.local.{}.tasks.maximum",
                "stream.{}.input",
                "stream.{}.input.field.separator",
                "stream.{}.output",
                "stream.{}.output.field.separator",
                "stream.num.{}.output.key.fields",
            )
        ),
        "amr.reduce.group.fields",
        "amr.task.output.limit",
        "mapred.child.env",
        "mapred.child.java.opts",
        "mapred.partitioner.class",
        "mapreduce.framework.name",
        "mapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs",
        "mapreduce.job.node-label-expression",
        "mapreduce.job.tags",
        "mapreduce.job.user.name",
        "num.key.fields.for.partition",
        "stream.jobconf.truncate.limit",
        "stream.map.input.ignoreKey",
        "stream.minRecWrittenToEnableSkip_",
        "stream.non.zero.exit.is.failure",
        "stream.stderr.reporter.prefix",
        "textinputformat.record.delimiter",
    )
)

# What Hadoop hides from its own logs (hadoop.security.sensitive-config-keys), and access keys and tokens.
CREDENTIAL = re.compile(
    r"(secret|password|passwd|username|credentials?|keystore\.pass|(api|access|session|private)[._]?key|[._]token)$"
    r"|secret.?(access.?)?key|encryption\.(key|algorithm|context)|oauth|fs\.azure\.account\.key"
    r"|fs\.gs\.(auth|encryption|proxy)|fs\.s3.*accesskeyid",
    re.IGNORECASE,
)
