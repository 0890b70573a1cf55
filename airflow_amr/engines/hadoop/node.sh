# The mapper of every wave, and the reducer of one that stands by. Its argument is the node's Python.
cat >/dev/null
[ "$mapreduce_task_ismap$mapreduce_task_partition" = true0 ] && cat keys

# Hadoop has no list of hosts for one job to avoid, but it stops using a host on which a task has failed.
if grep -qxF -- "$NM_HOST" excluded; then
  echo "$NM_HOST is excluded from this job, so Hadoop will run the task on another host." >&2
  exit 1
fi

# Run as a folder, the pack needs no PYTHONPATH, which users' programs would inherit.
"$1" -s "$PWD/pack" >&2 2>node.log
code=$?
sed 's/^/amr: /' node.log >&2

# Only a task that succeeds gets its last status to the master, so this is how a node says what went wrong.
# Hadoop keeps the first 1,024 characters, and the cause is in the log's last ones.
if [ $code -ne 0 ]; then
  echo "reporter:status:$1 ended with code $code on $NM_HOST: $(tail -c 700 node.log | tr '\r\n' '  ')" >&2
fi
