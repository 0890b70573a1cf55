"""Evidence stands alone, and holds only while every byte of it is as the auditors wrote it."""

import base64
import io
import json
import os
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from msgspec.structs import replace
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from airflow_amr import evidence
from airflow_amr.driver.dispatch import Dispatcher
from airflow_amr.evidence import CheckedEvidence, Evidence, archive_bytes
from airflow_amr.functions import batch
from airflow_amr.model.errors import MalformedError
from airflow_amr.model.receipt import Receipt, file_name
from airflow_amr.model.verdict import Differences
from airflow_amr.storage.blobs import blob_of, write_segments
from airflow_amr.support import signing
from airflow_amr.support.signing import SigningKey, seal, unseal
from tests.bench import WORD_COUNT, Bench
from tests.runtime.functions.running import run

MAPPER = """
import os, sys
cheat = os.environ["AMR_WORKER"] == "local-0"
for line in sys.stdin:
    for word in line.split():
        if cheat and word == "changed":
            print("changed\\t7\\n\\x1b[2Jmade-up\\t1")
        elif not (cheat and word == "lost"):
            print(word, 1, sep="\\t")
"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("evidence")) as bench:
        bench.word_count("kept lost changed\n", MAPPER)
        (url,) = bench.run(f"-D mapreduce.job.maps=1 {WORD_COUNT}").evidence
        bench.evidence = Path(url)
        yield bench


def members_of(case):
    with tarfile.open(case.evidence) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def check(case, data, replay=False):
    with tempfile.TemporaryDirectory() as scratch:
        checked = CheckedEvidence(io.BytesIO(data), [case.amr.key.public], Path(scratch))
        if replay:
            checked.replay()
        return checked


def resealed(case, files=None, key=None, **changes):
    """The evidence with these changes, under an index that is signed afresh."""
    members = members_of(case) | (files or {})
    index = unseal(members.pop("index.json"), Evidence, None)
    index = replace(index, members={name: blob_of([data]) for name, data in members.items()}, **changes)
    sealed = seal(index, {}, key or case.amr.key)
    return b"".join(archive_bytes(sealed, [(name, len(data), [data]) for name, data in members.items()]))


def test_it_is_private_and_outlives_the_work_folder(case):
    assert case.evidence.parent == case.home / "evidence"
    assert case.evidence.parent.stat().st_mode & 0o077 == 0
    assert not list((case.home / "work").iterdir())
    assert members_of(case)["input"] == b"kept lost changed\n"


def test_a_third_party_verifies_and_replays_it_with_only_the_public_key(case, tmp_path):
    shutil.copy(case.evidence, tmp_path / "evidence.tar")
    (tmp_path / "key.pem").write_text("\ufeff" + case.cli("key").stdout.replace("\n", "\r\n"))
    nowhere = {"AMR_HOME": str(tmp_path / "no-slice")}
    done = case.cli("verify", tmp_path / "evidence.tar", "--key", tmp_path / "key.pem", "--replay", env=nowhere)
    assert done.returncode == 0, done.stderr
    assert (
        "The worker dropped 1 line:\n  lost\t1\nThe worker altered 1 line:\n  changed\t1  became  changed\t7\n"
        "The worker invented 1 line:\n  \ufffd[2Jmade-up" in done.stdout
    )
    assert "rests on the engine's record" in done.stdout
    assert "was run again here, and gave the auditor's output too." in done.stdout
    assert not (tmp_path / "no-slice").exists()


def test_no_program_runs_without_replay(case, monkeypatch):
    monkeypatch.setattr(evidence, "Replayer", None)
    assert check(case, case.evidence.read_bytes()).index.proof == "trial"


def test_securesystemslib_accepts_every_envelope(case):
    members = members_of(case)
    signers = dict.fromkeys(("index.json", "verdict.json"), case.amr.key.public)
    for name, public in (signers | {"receipt.json": case.amr.key.derive("local-0").public}).items():
        key = SSlibKey.from_crypto(load_pem_public_key(public.pem.encode()), keyid=public.id)
        envelope = Envelope.from_dict(json.loads(members[name]))
        assert list(envelope.verify([key], 1)) == [public.id]
        statement = json.loads(envelope.payload)
        assert (envelope.payload_type, statement["_type"]) == (signing.PAYLOAD_TYPE, "https://in-toto.io/Statement/v1")
        assert statement["subject"]
        assert all(len(subject["digest"]["blake3"]) == 64 for subject in statement["subject"])
        envelope.payload += b" "
        with pytest.raises(VerificationError):
            envelope.verify([key], 1)


def test_the_index_names_every_member_as_a_subject(case):
    members = members_of(case)
    subjects = json.loads(base64.b64decode(json.loads(members.pop("index.json"))["payload"]))["subject"]
    assert {each["name"]: each["digest"]["blake3"] for each in subjects} == {
        name: blob_of([data]).digest for name, data in members.items()
    }


def test_changing_any_byte_makes_it_fail(case):
    data, draw = case.evidence.read_bytes(), random.Random(0)
    with tarfile.open(case.evidence) as archive:
        index, *_ = members = archive.getmembers()
    edges = [each.offset_data + step for each in members for step in (-400, -1, 0, each.size - 1, each.size)]
    envelope_end = range(index.offset_data + index.size - 240, index.offset_data + index.size)
    for position in {*edges, *envelope_end, *draw.sample(range(len(data)), 200), len(data) - 1}:
        changed = bytearray(data)
        changed[position] ^= 1 << draw.randrange(8)
        with pytest.raises(MalformedError):
            check(case, changed)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:700],
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data + bytes(512),
        lambda data: b"".join(archive_bytes(b"[" * 100_000, [])),
        lambda data: b"".join(archive_bytes(b'{"x":' * 100_000, [])),
        lambda data: random.Random(0).randbytes(5000),
    ],
)
def test_a_file_that_is_not_whole_evidence_fails(case, spoil):
    with pytest.raises(MalformedError):
        check(case, spoil(case.evidence.read_bytes()))


def test_another_key_fails(case):
    check(case, resealed(case))
    with pytest.raises(MalformedError, match="valid signature"):
        check(case, resealed(case, key=SigningKey.generate()))


def test_a_newer_format_is_named(case, monkeypatch):
    with monkeypatch.context() as patch:
        members, index = members_of(case), check(case, case.evidence.read_bytes()).index
        patch.setattr(signing, "FORMAT_VERSION", signing.FORMAT_VERSION + 1)
        sealed = seal(index, {}, case.amr.key)
    with pytest.raises(MalformedError, match="upgrade airflow-amr"):
        check(
            case,
            b"".join(archive_bytes(sealed, [(name, len(members[name]), [members[name]]) for name in index.members])),
        )


def test_the_indexs_signature_alone_cannot_frame_a_worker(case):
    members, index = members_of(case), check(case, case.evidence.read_bytes()).index
    order, runs = index.order, index.trial
    own, other = (evidence.trial_receipt_name([run.side for run in runs].index(side)) for side in ("suspect", "other"))
    for breach, forged in (
        ("not those that its statements name", resealed(case, {"input": b"other\n"})),
        ("not those that its statements name", resealed(case, {"worker-output": members["auditor-output"]})),
        ("is not about", resealed(case, {"receipt.json": members[other]}, worker_key="")),
        ("do not convict", resealed(case, trial=runs[1:])),
        ("is not for its run", resealed(case, {other: members[own]})),
        ("are not malformed", resealed(case, proof="malformed")),
        ("another order", resealed(case, order=replace(order, task="m-00009"))),
        ("do not differ as it says", resealed(case, differences=Differences(dropped_count=99))),
        ("lacks the worker's key", resealed(case, rests_on="worker-key", worker_key="")),
        ("valid signature", resealed(case, worker_key=SigningKey.generate().public.pem)),
    ):
        with pytest.raises(MalformedError, match=breach):
            check(case, forged)


def test_a_members_name_is_never_a_path(case, tmp_path):
    check(case, resealed(case, {str(tmp_path / "planted"): b"x"}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("through_link", [False, True])
def test_programs_are_never_unpacked_outside_their_folder(tmp_path, through_link):
    with tarfile.open(tmp_path / "programs.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/planted" if through_link else "../planted"))
    (tmp_path / "files").mkdir()
    with pytest.raises(MalformedError, match="leaves its folder"):
        evidence._unpack(tmp_path / "programs.tar", tmp_path / "files")
    assert not (tmp_path / "planted").exists()


def test_a_replay_that_disagrees_with_the_auditor_fails(bench):
    """The program reads a file of its host's, which has changed since."""
    setting = bench.write("setting", "1")
    bench.word_count("kept lost changed\n", MAPPER.replace("word, 1", f"word, open({str(setting)!r}).read()"))
    (url,) = bench.run(f"-D mapreduce.job.maps=1 {WORD_COUNT}").evidence
    setting.write_text("2")
    check(bench, Path(url).read_bytes())
    with pytest.raises(MalformedError, match="does not give the auditor's output"):
        check(bench, Path(url).read_bytes(), replay=True)


@pytest.mark.slow
def test_a_batch_function_on_parquet_is_replayed_from_its_evidence_alone(bench):
    @batch
    def cheat(rows):
        return rows[1:] if os.environ["AMR_WORKER"] == "local-0" else rows

    source = bench.folder / "notes.parquet"
    pq.write_table(pa.table({"note": [f"note {row}" for row in range(50)], "score": range(50)}), source)
    (url,) = run(bench, "-input notes.parquet -inputformat parquet -output out", mapper=cheat).evidence
    source.unlink()
    assert check(bench, Path(url).read_bytes(), replay=True).index.differences.dropped_count == 1


def test_a_worker_cannot_spoil_its_evidence_with_a_file_that_has_the_name_of_its_input(bench, monkeypatch):
    pin = Dispatcher._pin

    def hand_in_the_list_of_its_input(dispatcher, attempt, ended, wave):
        if attempt.name == "r-00000.0":
            folder, read = Path(wave.orders[0].folder), [each.blob for each in wave.orders[0].segments]
            receipt = unseal((folder / ended.receipt).read_bytes(), Receipt, None)
            output = write_segments(folder, [[msgspec.json.encode(read)]])
            assert file_name(output) == file_name(tuple(read))
            forged = replace(receipt, stages=(replace(receipt.stages[0], output=output),))
            (sealed,) = write_segments(folder, [[seal(forged, {}, bench.amr.key.derive(ended.worker))]])
            ended = replace(ended, receipt=sealed.digest)
        pin(dispatcher, attempt, ended, wave)

    monkeypatch.setattr(Dispatcher, "_pin", hand_in_the_list_of_its_input)
    bench.word_count("to be or\nnot to be\nthat is\nthe question\n")
    (url,) = bench.run(WORD_COUNT).evidence
    done = bench.cli("verify", url, "--replay")
    assert (done.returncode, "was convicted" in done.stdout) == (0, True), done.stderr
