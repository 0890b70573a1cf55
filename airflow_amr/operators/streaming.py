"""The task that runs a job and leaves its output staged for the audit."""

from __future__ import annotations

import inspect
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.sdk.log import mask_secret

from airflow_amr.model.errors import AmrError, InputChangedError, OutageError, ProgramError, UsageError
from airflow_amr.model.job import Drill
from airflow_amr.model.manifest import Owner
from airflow_amr.model.verdict import Policy
from airflow_amr.operators.arguments import (
    ARGUMENTS,
    Replay,
    check_unrendered,
    check_unrendered_policy,
    command_words,
    credentials_in,
    deadline_seconds,
    declared_credentials,
    is_known,
    notifiers_in,
    policy_of,
    setting,
)
from airflow_amr.operators.base import XCOM_KEY, JobReference, SliceOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_amr.model.recipe import Request
    from airflow_amr.slice import Slice


Paths = str | Path | Sequence[str | Path]
Program = str | Callable[..., Any]


class StreamingMapReduceOperator(SliceOperator):
    """Runs a Hadoop Streaming job. Nothing is visible until its AuditOperator has passed it.

    docs/airflow.md describes each argument.
    """

    template_fields: Sequence[str] = (*ARGUMENTS, "overwrite", "drill", "amr_conn_id")
    template_fields_renderers = {"streaming_args": "bash", "properties": "json", "env": "json", "drill": "json"}
    ui_color = "#fdeec9"
    retried_errors = (OutageError, ProgramError, InputChangedError)

    def __init__(
        self,
        *,
        input_paths: Paths | None = None,
        output_path: str | Path | None = None,
        mapper: Program | None = None,
        combiner: Program | None = None,
        reducer: Program | None = None,
        files: Paths | None = None,
        archives: Paths | None = None,
        num_reducers: int | str | None = None,
        num_maps: int | str | None = None,
        properties: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
        secrets: Mapping[str, Any] | None = None,
        partitioner: str | None = None,
        input_format: str | None = None,
        output_format: str | None = None,
        group_fields: int | str | None = None,
        streaming_args: str | Sequence[str] | None = None,
        overwrite: bool | str = False,
        online: bool = False,
        audit: bool = True,
        replay: Replay | None = None,
        drill: Drill | Mapping[str, Any] | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        programs = {"mapper": mapper, "combiner": combiner, "reducer": reducer}
        # Airflow would call a function that it finds in a template field, so only its name stays there.
        self._functions = {role: program for role, program in programs.items() if callable(program)}
        self.mapper, self.combiner, self.reducer = map(_label, programs.values())
        self.input_paths, self.output_path = _templatable(input_paths), _templatable(output_path)
        self.files, self.archives = _templatable(files), _templatable(archives)
        self.num_reducers, self.num_maps, self.group_fields = num_reducers, num_maps, group_fields
        self.properties, self.env, self.secrets, self.partitioner = properties, env, secrets, partitioner
        self.input_format, self.output_format, self.streaming_args = input_format, output_format, streaming_args
        self.overwrite, self.online, self.audit, self.replay = overwrite, online, audit, replay
        self.drill = msgspec.to_builtins(drill) if isinstance(drill, Drill) else drill
        self.do_xcom_push = self.do_xcom_push or audit  # the audit finds its job by XCom

        check_unrendered(self._arguments())
        check_unrendered_policy(None, None, replay)
        if is_known(overwrite):
            _flag("overwrite", overwrite)
        if is_known(self.drill):
            self._drill()
        if not (isinstance(audit, bool) and isinstance(online, bool)):
            raise UsageError("audit and online take True or False. They shape the DAG, so they cannot be templates.")
        if online and not audit:
            raise UsageError("online=True audits the job as it runs, so it cannot go with audit=False. Remove one.")
        if audit and kwargs.get("outlets"):
            raise UsageError(f"The output of {self.task_id} exists only after its audit. Move outlets to that task.")

    def render_template(self, *args: Any, **kwargs: Any) -> Any:
        """Airflow stores and shows what is rendered before the task starts, so credentials are masked here."""
        rendered = super().render_template(*args, **kwargs)
        for credential in credentials_in(rendered):
            mask_secret(credential)
        return rendered

    def _do_render_template_fields(self, *args: Any, **kwargs: Any) -> None:
        """One argument may declare what another holds, so this waits for them all. Mapped tasks call only this."""
        super()._do_render_template_fields(*args, **kwargs)
        for credential in declared_credentials(self._arguments()):
            mask_secret(credential)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ARGUMENTS}

    def _drill(self) -> Drill | None:
        given: Any = self.drill
        if not given or given in ("None", "{}"):  # as a template renders a param that was left empty
            return None
        if not self.audit:
            raise UsageError("A drill with audit=False would publish wrong output. Remove one.")
        try:
            if isinstance(given, str):  # a template renders a dict as Python would write it
                given = literal_eval(given) if given.startswith("{") else {"workers": given.replace(",", " ").split()}
            if isinstance(given, Mapping) and (unknown := given.keys() - set(Drill.__struct_fields__)):
                raise UsageError(f"A drill has no {min(unknown)!r}. It has {', '.join(Drill.__struct_fields__)}.")
            return msgspec.convert(given, Drill, strict=False)
        except (msgspec.ValidationError, ValueError, SyntaxError) as error:
            raise UsageError(
                f'drill is not valid: {error}. Give a worker\'s name, or {{"workers": ["local-1"], "rate": 0.05}}.'
            ) from None

    def execute(self, context: Context) -> Any:
        with self._airflow_errors():
            audit = self._audit_task(context)
            with self._slice(self.amr_conn_id) as amr:
                from airflow_amr.driver.loop import stop_running

                try:
                    return self._drive(amr, self._submit(amr, audit, context), context)
                except AirflowTaskTimeout:
                    with suppress(AmrError, OSError):
                        stop_running(amr, _owner(context))
                    raise

    def _submit(self, amr: Slice, audit: Any, context: Context) -> str:
        from airflow_amr.driver.submit import submit

        job_id = submit(
            amr,
            self._request(amr, context),
            _owner(context),
            audit and self._first_policy(amr, audit, context),
            overwrite=_flag("overwrite", self.overwrite),
            drill=self._drill(),
            audit_task_id=audit.task_id if audit else "",
        )
        self.log.info("This is job %s. %s", job_id, self._drill() or "")
        context["ti"].xcom_push(XCOM_KEY, self._reference(amr, job_id))
        return job_id

    def _resume(self, context: Context, job_id: str) -> Any:
        with self._airflow_errors(), self._slice(self.amr_conn_id) as amr:
            return self._drive(amr, job_id, context)

    def _drive(self, amr: Slice, job_id: str, context: Context) -> Any:
        from airflow_amr.driver.loop import finish, run_tasks
        from airflow_amr.operators.reporting import describe_outlets

        detach = self._detaches(amr) and not self.online
        audit = self._audit_task(context)
        with self._driving(amr, job_id, context, notifiers_in(setting(audit, "on_conviction"))):
            if self.audit:
                done = run_tasks(
                    amr,
                    job_id,
                    online=self.online,
                    detach=detach,
                    deadline=deadline_seconds(setting(audit, "deadline")),
                )
            else:
                self._published = finish(amr, job_id, detach=detach)
                done = self._published is not None
        if not done:
            self._defer_until_waves_end(amr, self.amr_conn_id, job_id)
        if self.audit:
            return self._reference(amr, job_id)
        describe_outlets(self.outlets, self._reports, context)
        return self._reports[-1].record.plan.output

    def _stop_detached(self, context: Context) -> None:
        from airflow_amr.driver.loop import stop
        from airflow_amr.ledger import jobs

        with self._slice(self.amr_conn_id, warm=False) as amr:
            with amr.ledger.reading() as db:
                records = jobs.unfinished_for(db, _owner(context))
            for record in records:
                stop(amr, record.plan.job.id)

    def _reference(self, amr: Slice, job_id: str) -> dict[str, Any]:
        return JobReference(job_id, amr.ledger.id, self.amr_conn_id or None).as_xcom()

    def _request(self, amr: Slice, context: Context) -> Request:
        from airflow_amr.driver.submit import read_command

        words = command_words(self._arguments() | dict.fromkeys(self._functions))
        return read_command(amr, words, str(Path(context["dag"].fileloc).parent), functions=self._functions)

    def _audit_task(self, context: Context) -> Any:
        audits = _audits_of(self.task_id, context["dag"])
        if len(audits) == self.audit:
            return audits[0] if audits else None
        if not audits:
            raise UsageError(
                f"The job {self.task_id} has no audit, so it could never publish. Add AuditOperator(job=...), "
                "use audited_job, or set audit=False."
            )
        names = " and ".join(sorted(task.task_id for task in audits))
        raise UsageError(f"The job {self.task_id} is audited by {names}. Keep {'one' if self.audit else 'none'}.")

    def _first_policy(self, amr: Slice, audit: Any, context: Context) -> Policy:
        """For online audits. The audit task has the last word, and it alone can read what other tasks return."""

        def rendered(name: str) -> Any:
            value = setting(audit, name)
            knowable = isinstance(value, str | int | float) and "xcom_pull" not in str(value)
            return self.render_template(value, context) if knowable else None

        given = (rendered("accountability"), rendered("tamper_rate"), setting(audit, "replay"), self.replay)
        return policy_of(*given, default_replay=amr.settings.replay)


def _label(program: Any) -> Any:
    return f"{getattr(inspect.unwrap(program), '__name__', type(program).__name__)}()" if callable(program) else program


def _templatable(paths: Any) -> Any:
    """Airflow renders text, and leaves a Path alone."""
    if isinstance(paths, list | tuple):
        return list(map(_templatable, paths))
    return str(paths) if isinstance(paths, Path) else paths


def _flag(name: str, value: Any) -> bool:
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise UsageError(f"{name} is {value!r}; give True or False.") from None


def _owner(context: Context) -> Owner:
    ti, date = context["ti"], context.get("logical_date")
    index = -1 if ti.map_index is None else ti.map_index
    return Owner(ti.dag_id, ti.task_id, ti.run_id, index, date.isoformat() if date else "")


def _audits_of(job_task_id: str, dag: Any) -> list[Any]:
    """The audit tasks, mapped or not, that name this job."""

    def named(task: Any) -> set[str]:
        given = [task.partial_kwargs.get("job"), task.expand_input.value] if task.is_mapped else task.job
        return {each.task_id for each, _ in XComArg.iter_xcom_references(given)}

    after = dag.get_task(job_task_id).downstream_list
    return [
        task for task in after if getattr(task.operator_class, "publishes_job", False) and job_task_id in named(task)
    ]
