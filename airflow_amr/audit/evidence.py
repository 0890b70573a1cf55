"""Checks an evidence file with nothing but the auditors' public keys. Whatever does not hold is a MalformedError.

1. The auditors signed the index, and the file is byte for byte what the index describes.
2. They signed a `wrong` verdict on this receipt, and the receipt is for this order.
3. The input, the programs and the worker's output are the ones that the receipt names.
4. The auditor's output differs from the worker's, as the index says.
5. The proof that the index names holds: a trial's runs, or a malformed file. Evidence against a suspect has none.
6. Only on request, as it runs the evidence's programs: a replay here gives the auditor's output again.
"""

import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from airflow_amr.audit.compare import compare_multisets, same_rows
from airflow_amr.audit.examination import Examination
from airflow_amr.audit.exhibits import AUDITORS_OUTPUT, INPUT, INPUT_ENDS, WORKERS_OUTPUT, ExhibitedRecords, spans_name
from airflow_amr.audit.judge import replay_limits
from airflow_amr.model.errors import DamagedError, MalformedError, ProgramError, UsageError, require
from airflow_amr.model.evidence import Evidence
from airflow_amr.model.job import Order, Segment
from airflow_amr.model.receipt import Receipt, Result, file_name, segments_in
from airflow_amr.model.trial import outcome
from airflow_amr.model.value import Blob, value_digest
from airflow_amr.model.verdict import Verdict
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.inputs import GroupInput, StageInput
from airflow_amr.storage.blobs import copy_segments
from airflow_amr.storage.columns import FileColumn
from airflow_amr.storage.dossier import MAX_INDEX_BYTES, DossierReader
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.storage.signing import PublicKey, require_canonical, unseal

RECEIPT, VERDICT, WITNESS_RECEIPT, WITNESS_VERDICT = (
    "receipt.json",
    "verdict.json",
    "witness-receipt.json",
    "witness-verdict.json",
)
PROGRAMS = "programs.tar"


def trial_receipt_name(place: int) -> str:
    return f"trial-{place + 1:02d}-receipt.json"


class CheckedEvidence:
    """Steps 1 to 5 hold for any instance."""

    def __init__(self, stream: IO[bytes], keys: Sequence[PublicKey], scratch: Path) -> None:
        self._keys, self._scratch = keys, scratch
        reader = DossierReader(stream)
        require_canonical(reader.index)
        with _its_own_mistakes():
            self.index = index = unseal(reader.index, Evidence, keys)
            worker_keys = [PublicKey(index.worker_key)] if index.worker_key else None
        reader.extract(index.members, scratch)

        require(worker_keys or index.rests_on == "master", "it lacks the worker's key that it rests on")
        receipt, self.verdict = self._judged(RECEIPT, VERDICT, worker_keys)
        require(self.verdict.outcome == "wrong", "its verdict is not `wrong`")
        require(receipt.order == value_digest(index.order), "its receipt is for another order")
        self.finding, exhibits = self.verdict.stages[-1], self.verdict.exhibits
        claims = {each.stage: each for each in receipt.stages}
        if exhibits is None or self.finding.stage not in claims:
            raise MalformedError("its verdict has no exhibits")

        claimed, job = claims[self.finding.stage], index.order.job
        require(tuple(claims) == index.order.stages, "its receipt is for other stages than its order's")
        for made in (*receipt.stages, exhibits.replay):
            segments = job.segments_made(made.stage)
            require(len(made.output) == segments > 0, "its outputs are not the files that the task makes")
        require(exhibits.replay.stage == claimed.stage, "its replay is of another stage")
        named = {PROGRAMS: job.bundle} | exhibits.files
        named |= {spans_name(reading): blob for reading, blob in claimed.spans.items()}
        require(named.items() <= index.members.items(), "its files are not those that its statements name")
        self._source = self._input(receipt)
        require(self._source.digest == claimed.read == exhibits.replay.read, "its input is not what the worker read")
        self._tiling(WORKERS_OUTPUT, claimed.output)
        self._tiling(AUDITORS_OUTPUT, exhibits.replay.output)
        self._workers, self._auditors = Result(str(scratch), claimed), Result(str(scratch), exhibits.replay)
        self._check_difference()

        if index.proof == "trial":
            self._check_trial(receipt, worker_keys)
        elif index.proof == "malformed":
            require(self._breaks_the_format(), "the worker's files are not malformed")
        elif index.proof == "witness":
            self._check_witness()

    def _check_trial(self, wrong: Receipt, worker_keys: list[PublicKey] | None) -> None:
        """Whether a run whose files differ has other rows too is the auditors' word. The rest is in the receipts."""
        require(outcome(self.index.trial) == "convicted", "its trial's runs do not convict")
        for place, run in enumerate(self.index.trial):
            if run.result == "void" or run.side == "auditor":
                continue
            name, on_suspect = trial_receipt_name(place), run.side == "suspect"
            receipt = unseal(self._statement(name), Receipt, worker_keys if on_suspect else None)
            found = (self.index.members[name].digest, receipt.order, receipt.worker, run.worker == wrong.worker)
            require(found == (run.receipt, wrong.order, run.worker, on_suspect), f"{name} is not for its run")
            outputs = [each.output for each in receipt.stages if each.stage == self.finding.stage]
            require(outputs, f"{name} has no output")
            require(not on_suspect or self._auditors.receipt.output not in outputs, f"{name} has the right output")

    def _breaks_the_format(self) -> bool:
        try:
            Examination(LOCAL, self.index.order, self._workers, self._source, "", 0, self._scratch)
        except MalformedError:
            return True
        except DamagedError as error:
            raise MalformedError(f"its files cannot be scanned: {error}") from error
        return False

    def _check_witness(self) -> None:
        _, witness = self._judged(WITNESS_RECEIPT, WITNESS_VERDICT, None)
        digests = {
            each for stage in witness.stages if stage.stage == self.finding.stage for each in stage.replay_digests
        }
        require(
            (witness.job, witness.attempt.partition(".")[0]) == (self.verdict.job, self.index.order.task)
            and witness.outcome == "passed"
            and witness.worker != self.verdict.worker
            and digests.intersection(self.finding.replay_digests),
            "no other worker's output equals the auditor's",
        )

    def _path(self, name: str) -> Path:
        require(name in self.index.members, f"it lacks {name}")
        return self._scratch / self.index.members[name].digest

    def _statement(self, name: str) -> bytes:
        require(self._path(name).stat().st_size <= MAX_INDEX_BYTES, f"{name} is too large")
        return self._path(name).read_bytes()

    def _judged(self, receipt_name: str, verdict_name: str, signers: list[PublicKey] | None) -> tuple[Receipt, Verdict]:
        receipt = unseal(self._statement(receipt_name), Receipt, signers)
        with _its_own_mistakes():
            verdict = unseal(self._statement(verdict_name), Verdict, self._keys)
        expected = (self.index.members[receipt_name].digest, receipt.job, receipt.attempt, receipt.worker)
        found = (verdict.receipt, verdict.job, verdict.attempt, verdict.worker)
        require(verdict.stages and found == expected, f"{verdict_name} is not about {receipt_name}")
        return receipt, verdict

    def _tiling(self, name: str, blobs: tuple[Blob, ...]) -> tuple[Segment, ...]:
        """Check that the member is these blobs end to end, and file it as a stage's reader expects it."""
        path, segments = self._path(name), segments_in(str(self._scratch), blobs)
        require(path.stat().st_size == sum(blob.size for blob in blobs), f"{name} is not the size that is claimed")
        try:
            copy_segments(LOCAL, [Segment(str(path), each.offset, each.blob) for each in segments], self._scratch)
        except DamagedError:
            raise MalformedError(f"{name} does not match the digests that are claimed for it") from None
        return segments

    def _input(self, receipt: Receipt) -> StageInput:
        order, stage = self.index.order, self.finding.stage
        if stage == "map":
            records, ends = self._path(INPUT), FileColumn(self._path(INPUT_ENDS))
            require(self.index.members[INPUT_ENDS].size == 8 * len(ends), f"{INPUT_ENDS} is not whole numbers")
            last = ends[-1] if len(ends) else 0
            require(ends.ascends() and last == records.stat().st_size, f"{INPUT_ENDS} does not fit {INPUT}")
            return ExhibitedRecords(order.job.recipe, records, self._path(INPUT_ENDS), records.name)
        if stage == "combine":
            streams = [(segment,) for segment in self._tiling(INPUT, receipt.stages[0].output)]
            return GroupInput(LOCAL, order.job.recipe, stage, streams, self._scratch)
        segments = self._tiling(INPUT, tuple(segment.blob for segment in order.segments))
        return GroupInput(LOCAL, order.job.recipe, stage, [segments], self._scratch)

    def _check_difference(self) -> None:
        job, ours, theirs = self.index.order.job, self._auditors, self._workers
        require(file_name(ours.receipt.output) in self.finding.replay_digests, "the replay is not the verdict's")
        if self.index.differences is None:  # the scan failed, perhaps only on the spans or the counts
            require(ours.receipt != theirs.receipt, "the worker's files equal the auditor's")
            return
        found = compare_multisets(job, ours, theirs, self._scratch)
        require(found == self.index.differences, "the outputs do not differ as it says")
        require(not same_rows(job, ours, theirs), "the worker's output equals the auditor's")

    def replay(self, credentials: Mapping[str, str] = {}) -> None:
        """Step 6. The replay is confined, whatever the job's policy was, so most programs need no credential."""
        names = self.index.order.job.recipe.credentials
        if unknown := credentials.keys() - names:
            raise UsageError(f"The job had no credential {min(unknown)}. It had {', '.join(names) or 'none'}.")
        try:
            self._replay(self.index.order.given(credentials))
        except MalformedError as error:
            if missing := [name for name in names if name not in credentials]:
                raise UsageError(
                    f"The evidence holds none of the job's credentials, and without them {error}\nIf the program needs "
                    f"them, put them in the environment and add {' '.join(f'--credential {name}' for name in missing)}."
                ) from error
            raise

    def _replay(self, order: Order) -> None:
        files = self._scratch / "programs"
        files.mkdir()
        try:
            _unpack(self._path(PROGRAMS), files.resolve())
        except (tarfile.TarError, KeyError, RuntimeError) as error:
            raise MalformedError(f"its programs cannot be unpacked safely: {error}") from error
        limits = replay_limits(order, self._auditors, 0)
        try:
            ours = Replayer(order, self.finding.stage, files, self._scratch, limits).whole(self._source)
        except (ProgramError, UsageError) as error:
            raise MalformedError(f"the replay failed on this machine. {error}") from error
        same = same_rows(order.job, self._auditors, ours) or (
            self.finding.unordered and compare_multisets(order.job, self._auditors, ours, self._scratch).is_empty
        )
        require(same, "a replay here does not give the auditor's output")


@contextmanager
def _its_own_mistakes() -> Iterator[None]:
    """A bad policy, drill or key is a mistake of whoever gives it, and here that is the file."""
    try:
        yield
    except UsageError as error:
        raise MalformedError(f"it holds what no job can: {str(error).removesuffix('.')}") from error


def _unpack(bundle: Path, folder: Path) -> None:
    """A symbolic link may point anywhere, as a virtual environment's do, but nothing is written through one."""
    with tarfile.open(bundle, "r:") as archive:
        archive.extraction_filter = lambda member, _: member  # Python's own filters came only with 3.11.4
        for member in archive:
            names = [member.name, member.linkname] if member.islnk() else [member.name]
            within = all((folder / name).resolve().is_relative_to(folder) for name in names)
            plain = member.isfile() or member.isdir() or member.issym() or member.islnk()
            require(within and plain, "its programs cannot be unpacked safely: one is a device or leaves its folder")
            archive.extract(member, folder, set_attrs=False)
            if member.isfile():
                (folder / member.name).chmod(member.mode & 0o755)
