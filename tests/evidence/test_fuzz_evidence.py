"""Evidence that is well signed and whose digests all agree, but that says anything at all, holds or is refused.

Set FUZZ_EXAMPLES for a longer run.
"""

import base64
import copy
import json
import os
import re
import tarfile
from contextlib import suppress
from itertools import accumulate, pairwise

import msgspec
import pytest
from hypothesis import HealthCheck, event, example, given, settings
from hypothesis import strategies as st

from airflow_amr.cli.verify import verify
from airflow_amr.evidence import INDEX_NAME, RECEIPT, VERDICT, Evidence, archive_bytes
from airflow_amr.model.errors import AuditError, UsageError
from airflow_amr.model.job import Drill, Order
from airflow_amr.model.receipt import file_name
from airflow_amr.model.value import Blob, value_digest
from airflow_amr.storage.blobs import blob_of
from airflow_amr.support.signing import PAYLOAD_TYPE, Envelope
from tests.bench import WORD_COUNT, Bench, prose
from tests.fuzzing import edited, edits

STATEMENTS = (RECEIPT, VERDICT)
STAGES = ("map", "combine", "reduce")
# No free text: a replay would run it as a command.
VALUES = (
    *(None, True, False, -1, 0, 1, 2, 0.5, 2**31, 2**53 - 1, 2**70, 1e300),
    *("", "x", "\0", "-", "../x", "é\x1b", "CQ==", "Cg==", "0" * 64, "r-00000", "m-", "passed", *STAGES),
    *("parquet", "n-line", "key-value-text", "range", "key-field", "offset"),
    *([], [[]], [""], [{}], ["eA==", ""], [{"first_field": 0}], [{"last_field": 2**31 - 1, "numeric": True}]),
    *({}, {"": ""}, {"a=b": "\0"}, {"TZ": "../x"}, {"delimiter": "\0"}, {"late": {"digest": "0" * 64, "size": 8}}),
)
FILES = ("input", "input-ends", "worker-output", "auditor-output", "programs.tar", "worker-partitions-map.json")
changes = st.tuples(st.integers(0, 10_000), st.sampled_from(["set", "remove", "repeat"]), st.sampled_from(VALUES))


def places(tree):
    """Each container in a JSON tree, with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def in_full(value):
    """As JSON, but with the fields that hold their defaults, so that those are changed too."""
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: in_full(getattr(value, field.name)) for field in msgspec.structs.fields(value)}
    return [in_full(each) for each in value] if isinstance(value, tuple) else json.loads(msgspec.json.encode(value))


class Forgery:
    """An evidence file taken apart. Whatever is changed, the digests that lead to it are mended."""

    def __init__(self, path):
        with tarfile.open(path) as archive:
            self.files = {member.name: archive.extractfile(member).read() for member in archive}
        self.statements = [name for name in self.files if name.endswith(STATEMENTS)]
        self.statements.sort(key=VERDICT.__eq__)
        envelopes = {name: json.loads(self.files[name]) for name in (INDEX_NAME, *self.statements)}
        self.trees = {name: json.loads(base64.b64decode(each["payload"])) for name, each in envelopes.items()}
        self.trees[INDEX_NAME]["predicate"] = in_full(msgspec.convert(self.said(INDEX_NAME), Evidence))
        self.order = self.said("receipt.json")["order"]
        del self.files[INDEX_NAME]

    def said(self, name):
        return self.trees[name]["predicate"]

    def rename(self, old, new):
        for tree, key in list(places(self.trees)):
            if tree[key] == old:
                tree[key] = new

    def change_statement(self, name, place, how, value):
        found = list(places(self.said(name)))
        tree, key = found[place % len(found)]
        if how == "remove":
            del tree[key]
        elif how == "repeat" and isinstance(tree, list):
            tree.append(copy.deepcopy(tree[key]))
        else:
            tree[key] = copy.deepcopy(value)

    def change_file(self, name, byte_edits):
        """In the first segment, if the file is several."""
        data, order = self.files[name], self.said(INDEX_NAME)["order"]
        claims = [*self.said("receipt.json")["stages"], self.said("verdict.json")["exhibits"]["replay"]]
        lists = {each: json.loads(text) for each, text in self.files.items() if "partitions" in each}
        tilings = [*(each["output"] for each in claims if "output" in each), *lists.values()]
        tilings.append([each["blob"] for each in order["segments"]])
        old = old_blobs = None
        for tiling in (*tilings, [in_full(blob_of([data]))]):
            pieces = [data[a:b] for a, b in pairwise(accumulate((each["size"] for each in tiling), initial=0))]
            if not old and b"".join(pieces) == data and tiling == [in_full(blob_of([piece])) for piece in pieces]:
                old, old_blobs = pieces, msgspec.convert(tiling, tuple[Blob, ...])
        new = [edited(old[0], byte_edits), *old[1:]]
        new_blobs = tuple(blob_of([piece]) for piece in new)
        self.rename(in_full(old_blobs[0]), in_full(new_blobs[0]))
        for listed in (each for each, blobs in lists.items() if blobs == in_full(old_blobs)):
            self.replace_file(listed, msgspec.json.encode(new_blobs))
            for claim in (each["partition_list"] for each in claims if "partition_list" in each):
                if claim["digest"] == value_digest(new_blobs):
                    claim["output_size"] = sum(map(len, new))
        for digest in (file_name, value_digest):
            self.rename(digest(old_blobs), digest(new_blobs))
        self.replace_file(name, b"".join(new))

    def replace_file(self, name, data):
        old, new = blob_of([self.files[name]]), blob_of([data])
        self.rename(in_full(old), in_full(new))
        self.rename(old.digest, new.digest)
        self.files[name] = data

    def sealed(self, name, key):
        envelope = Envelope(msgspec.json.encode(self.trees[name]), PAYLOAD_TYPE, ())
        return msgspec.json.encode(msgspec.structs.replace(envelope, signatures=(key.sign(envelope),)))

    def write(self, path, key, worker_key):
        with suppress(msgspec.ValidationError, UsageError):
            order = msgspec.json.decode(msgspec.json.encode(self.said(INDEX_NAME).get("order")), type=Order)
            self.rename(self.order, value_digest(order))
        for name in self.statements:
            self.files[name] = self.sealed(name, key if name == VERDICT else worker_key)
            # By name, since a worker's receipts for one order may all be the same bytes.
            blob, index = in_full(blob_of([self.files[name]])), self.said(INDEX_NAME)
            with suppress(LookupError, TypeError):
                index["members"][name] = blob
                if name != VERDICT:
                    about = self.said(VERDICT) if name == RECEIPT else index["trial"][int(name[6:8]) - 1]
                    about["receipt"] = blob["digest"]
        members = [(name, len(data), [data]) for name, data in self.files.items()]
        path.write_bytes(b"".join(archive_bytes(self.sealed(INDEX_NAME, key), members)))


@pytest.fixture(scope="module")
def drills(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("drills")) as bench:
        bench.word_count(prose(30, vocabulary=12))
        bench.write("key.pem", bench.amr.key.public.pem)
        bench.forgeries = {}
        for stage in STAGES:
            command = f"{WORD_COUNT} -combiner 'python3 reducer.py' -Dmapreduce.job.maps=1"
            drill = Drill(("local-0",), "alter", stage=stage, rate=0.3)
            bench.forgeries[stage] = Forgery(bench.run(command, drill=drill, overwrite=True).evidence[0])
        yield bench


def holds(drills, forgery, replay):
    """Whether `amr verify` accepts it. Any other end than that or a refusal is a failure."""
    path = drills.folder / "forged.tar"
    forgery.write(path, drills.amr.key, drills.amr.key.derive("local-0"))
    try:
        verify(str(path), drills.folder / "key.pem", replay=replay)
    except AuditError:
        return False
    except UsageError as refusal:
        if not re.search("install a package|none of the job's credentials", str(refusal)):
            raise
        return False
    return True


@pytest.mark.parametrize("stage", STAGES)
def test_a_forgery_gets_past_the_signatures_and_digests(drills, stage):
    forgery = copy.deepcopy(drills.forgeries[stage])
    forgery.said("receipt.json")["counters"] = {"made": {"up": 1}}
    forgery.said(INDEX_NAME)["order"]["job"]["seed"] = 1
    forgery.change_file("programs.tar", [(0.999, 1, b"x")])
    assert holds(drills, forgery, replay=True)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "400")), suppress_health_check=[HealthCheck.too_slow])
@given(
    st.sampled_from(STAGES),
    st.none() | st.tuples(st.sampled_from(FILES), edits),
    st.lists(st.tuples(st.sampled_from([INDEX_NAME, INDEX_NAME, *STATEMENTS]), changes), max_size=2),
    st.booleans(),
)
@example("map", None, [], False)  # so that at least one holds
def test_evidence(drills, stage, file_change, statement_changes, replay):
    forgery = copy.deepcopy(drills.forgeries[stage])
    if file_change and file_change[0] in forgery.files:
        forgery.change_file(*file_change)
    for name, change in statement_changes:
        forgery.change_statement(name, *change)
    if holds(drills, forgery, replay):
        event("it holds")
        verdict, index = forgery.said("verdict.json"), forgery.said(INDEX_NAME)
        assert (verdict["stages"][-1]["outcome"], verdict["worker"]) == ("wrong", forgery.said(RECEIPT)["worker"])
        if index["proof"] == "trial":
            assert [run["result"] for run in index["trial"] if run["side"] == "suspect"].count("different") >= 5
        assert forgery.files["worker-output"] != forgery.files["auditor-output"]


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("verdict.json", "accountability", 2),
        *((INDEX_NAME, field, "x") for field in ("id", "task", "worker_key", "misbehaviour")),
        *((INDEX_NAME, field, 2**31) for field in ("reducers", "key_fields")),
        (INDEX_NAME, "reducers", 3),
        (INDEX_NAME, "argv", ["\0"]),
        (INDEX_NAME, "variables", {"a=b": ""}),
    ],
)
def test_what_no_job_can_hold_is_refused(drills, name, field, value):
    forgery = copy.deepcopy(drills.forgeries["map"])
    next(tree for tree, key in places(forgery.said(name)) if key == field)[field] = value
    assert not holds(drills, forgery, replay=True)
