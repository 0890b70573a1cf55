"""Credentials leave the recipe, and come back exactly as they were given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Order
from airflow_amr.planning.credentials import Credentials, is_credential
from airflow_amr.planning.dialect import parse
from airflow_amr.planning.properties import KNOWN_NAMES
from airflow_amr.runtime.program.process import Reporter
from airflow_amr.storage.filesystems import LOCAL


def parsed(options, **more):
    return parse(LOCAL, f"-input in -output out {options}", files_base="/f", data_base="/d", **more)


def holding(credentials):
    return Order(None, "m-00000", 0).given(credentials)


@pytest.mark.parametrize(
    "options",
    [
        *(f"-cmdenv {name}=hunter2" for name in ("PGPASSWORD", "MYSQL_PWD", "DB_PASS", "TOKEN", "HMAC_KEY", "apiKey")),
        "-cmdenv 'SECRET_KEY_BASE=one hunter2; &,'",
        "-cmdenv DB=postgresql://etl:hunter2@db:5432/sales",
        "-cmdenv DB=redis://:a@b/hunter2@cache",
        "-cmdenv 'DSN=host=db password=hunter2 user=etl'",
        "-cmdenv 'DSN=Server=db;Pwd=hunter2;Uid=etl'",
        "-D 'feed=https://example.com/a?day=1&access_token=hunter2'",
        "-D db.password=hunter2 -D 'login=etl/${db.password}'",
        "-jobconf api.key=hunter2",
        "-mapper cat -D 'mapreduce.map.env=A=1,API_TOKEN=x hunter2,B=2'",
        "-mapper cat -D 'mapred.child.env=API_TOKEN=\"x,hunter2\"'",
        "-reducer cat -D mapreduce.reduce.env.API_TOKEN=hunter2",
        "-D 'mapred.child.java.opts=-Xmx1g -Djavax.net.ssl.keyStorePassword=hunter2'",
        "-mapper 'tag --password hunter2'",
        "-mapper 'tag --api-key=hunter2'",
        "-mapper 'tag --password=$A&b;hunter2'",
        "-mapper \"tag '--password=a hunter2'\"",
        "-mapper 'env PGPASSWORD=a&hunter2 psql'",
        "-reducer \"sh -c 'PGPASSWORD=hunter2 psql'\"",
        "-combiner \"curl -H 'Authorization: Basic hunter2'\"",
    ],
)
def test_a_credential_is_only_among_the_requests_credentials(options):
    request = parsed(options)
    assert "hunter2" not in repr((request.recipe, request.properties, request.warnings))
    assert "hunter2" in repr(request.credentials)
    assert request.recipe.credentials == tuple(request.credentials)


def test_what_only_resembles_one_stays_in_the_recipe():
    names = ("SORT_KEY", "KEY", "MIN_TOKEN_LENGTH", "TOKENIZER", "PASSWORD_FILE", "BYPASS", "PWD", *KNOWN_NAMES)
    hadoops = ("mapreduce.job.credentials.binary", "fs.s3a.aws.credentials.provider")
    assert list(filter(is_credential, (*names, *hadoops))) == []
    assert parsed("-input 'hdfs://[::1]:8020/a@b,abfs://box@account/c'").credentials == {}
    options = "-mapper \"awk '{ token=\\$1 }'\" -reducer 'sort --key=2' -cmdenv U=http://host:80/a@b -cmdenv PASSWORD="
    assert parsed(options).credentials == {}


def test_a_programs_own_text_is_no_credential():
    assert (
        parsed("""-mapper 'awk "{ token=tolower($i); print token }"' -reducer 'sh -c "token=$t run"'""").credentials
        == {}
    )


def test_a_program_gets_a_credential_that_a_property_refers_to_and_gets_it_whole():
    options = "-D db.password=hunter2 -D 'db.url=pg://u:${db.password}@h' -D 'dsn=a password=${db.password}'"
    request = parsed(f"{options} -D stream.jobconf.truncate.limit=9")
    revealed = [holding(request.credentials).reveal(request.recipe.variables[name]) for name in ("db_url", "dsn")]
    assert revealed == ["pg://u:hunter2@h", "a password=hunter2"]


def test_two_values_under_one_name_stay_apart():
    request = parsed("-mapper 'm --token a' -reducer 'r --token b' -cmdenv token=a")
    assert request.credentials == {"token": "a", "token_2": "b"}
    assert request.recipe.reducer.argv == ("r", "--token", "[credential:token_2]")


@given(
    st.sampled_from(["A", "A_TOKEN", "mapreduce.map.env"]),
    st.lists(st.sampled_from(["token=", "://", ":", "@", ",", "'", '"', " ", "x", "&", "Bearer "])),
)
def test_revealing_undoes_concealing(name, pieces):
    credentials, text = Credentials(), "".join(pieces)
    concealed = credentials.conceal(name, text)
    assert holding(credentials).reveal(concealed) == text


@pytest.mark.parametrize(
    "options",
    [
        "-input s3a://id:hunter2@bucket/logs",
        "-input s3a://id:a/hunter2@bucket/logs",
        "-input 'https://example.com/logs?X-Amz-Signature=hunter2'",
        "-files ftp://me:hunter2@host/mapper.py",
        "-cacheFile sftp://me:hunter2@host/table#table",
        "-D mapreduce.job.cache.files=sftp://me:hunter2@host/table",
        "-conf https://me:hunter2@host/job.xml",
        "-fs s3a://id:hunter2@bucket -input /logs",
        "-inputformat parquet -D amr.input.password=hunter2",
        "-cmdenv PASSWORD=two hunter2",
        "-cmdenv PASSWORD= hunter2",
        "-mapper 'a --token hunter2' -mapper b",
    ],
)
def test_a_refusal_does_not_quote_it(options):
    with pytest.raises(UsageError, match=r"credential|name=value") as refusal:
        parsed(options)
    assert "hunter2" not in str(refusal.value)


def test_a_function_cannot_carry_one_in_its_snapshot():
    api_token = "hunter2-hunter2"
    with pytest.raises(UsageError, match="uses api_token, which looks like a credential"):
        parsed("", functions={"mapper": lambda key, line: [(line, api_token)]})


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_stderr_is_masked_however_it_arrives(step):
    reporter = Reporter(b"reporter:", holding({"KEY": "first line\nsecond line", "PIN": "1"}).mask)
    said = b"reporter:counter:keys,first line,1\nreporter:status:first line\n1 key: first line\nsecond line"
    for start in range(0, len(said), step):
        reporter.read(said[start : start + step])
    assert (reporter.tail, reporter.status, reporter.counters) == ("1 key: ***\n***", "***", {"keys": {"***": 1}})
