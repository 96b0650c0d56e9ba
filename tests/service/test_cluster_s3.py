"""Downloads and `s3://` inputs, against a real S3 server."""

import io
import uuid
import zipfile

import httpx
import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from swishpress.api.errors import SwishpressError
from swishpress.files import File
from swishpress.importers.tables.data_file import open_table
from swishpress.jobs.settings import Settings
from swishpress.jobs.sources import S3Sources
from swishpress.jobs.store import ObjectStore
from tests.helpers.configs import replace_config
from tests.helpers.network_faults import run_truncating_proxy
from tests.helpers.services import run_local_http_server

pytestmark = pytest.mark.slow

# Larger than what obstore's own five retries can fetch through the truncating proxy.
LARGE_CONTENT = np.random.default_rng(0).bytes(12 * 2**20)


@pytest.fixture
def bucket(servers, monkeypatch):
    """The cluster's bucket. Stores that the test opens use its endpoint and keys."""
    for name, value in servers.settings.items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    return servers.open_bucket()


@pytest.fixture
def truncated_connections(servers, bucket, monkeypatch):
    with run_truncating_proxy(httpx.URL(servers.settings["AWS_ENDPOINT_URL"]).port, 1_500_000) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield


@pytest.fixture
def prefix(bucket):
    """A new prefix that holds two parts, of four bytes each."""
    prefix = f"team/{uuid.uuid4().hex}"
    for index in range(2):
        obstore.put(bucket, f"{prefix}/part-{index}.parquet", b"rows")
    return prefix


def open_sources(**settings):
    return S3Sources(Settings(**{"source_prefixes": ["s3://shared/team"], **settings}))


def read_upload(sources, upload):
    return b"".join(sources.read_object(upload.uri, upload.etag))


def assert_refused(sources, uri, code, message, field="dataset"):
    with pytest.raises(SwishpressError, match=message) as raised:
        sources.describe_object(field, uri)
    assert raised.value.code == code


@pytest.mark.usefixtures("truncated_connections")
@pytest.mark.parametrize("byte_range", [None, (1_000_001, 12_000_003)])
def test_store_download_with_dropped_connections_resumes_by_range(bucket, byte_range, caplog):
    obstore.put(bucket, "downloads/large", LARGE_CONTENT)
    chunks = ObjectStore(Settings(store_url="s3://shared/downloads")).read_object("large", byte_range)
    start, end = byte_range or (0, None)
    assert b"".join(chunks) == LARGE_CONTENT[start:end]
    assert "Resuming the download" in caplog.text


@pytest.mark.usefixtures("truncated_connections")
def test_source_replaced_during_download_is_a_conflict(bucket):
    obstore.put(bucket, "team/large.npz", LARGE_CONTENT)
    sources = open_sources()
    upload = sources.describe_object("dataset", "s3://shared/team/large.npz")
    chunks = iter(sources.read_object(upload.uri, upload.etag))
    next(chunks)
    obstore.put(bucket, "team/large.npz", LARGE_CONTENT[::-1])
    with pytest.raises(SwishpressError, match="changed or removed"):
        list(chunks)


def test_source_in_another_region_is_refused_with_the_cause(bucket, monkeypatch):
    def send_region_redirect(handler):
        handler.send_response(301)
        handler.send_header("x-amz-bucket-region", "eu-west-1")
        handler.end_headers()

    with run_local_http_server(send_region_redirect) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        for uri in ("s3://shared/team/data.npz", "s3://shared/team/rows/"):
            assert_refused(open_sources(), uri, "invalid_request", "AWS_REGION")


@pytest.mark.parametrize("uri", ["s3://shared/team/spark.parquet", "s3://shared/team/spark.parquet/"])
def test_prefix_of_spark_parts_is_read_like_its_directory(bucket, uri, tmp_path):
    files = {}
    for index, partition in enumerate(["region=a%3Ab", "region=north pole"]):
        content = io.BytesIO()
        pq.write_table(pa.table({"x": [index + 0.5]}), content)
        files[f"{partition}/part-0000{index}.snappy.parquet"] = content.getvalue()
    for name, content in (files | {"_SUCCESS": b""}).items():
        obstore.put(bucket, f"team/spark.parquet/{name}", content)
    obstore.put(bucket, "team/spark.parquet-old/part-0.parquet", b"another table")
    sources = open_sources()
    upload = sources.describe_object("dataset", uri)
    assert (upload.uri, upload.bytes) == ("s3://shared/team/spark.parquet/", sum(map(len, files.values())))
    path = tmp_path / "upload"
    path.write_bytes(read_upload(sources, upload))
    with zipfile.ZipFile(path) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files
    with open_table(File(upload.name, path), []) as table:
        assert list(table.shapes) == ["x", "region"]


@pytest.mark.parametrize("part_name", ["part-1.parquet", "part-2.parquet"], ids=["replaced", "added"])
def test_prefix_changed_after_acceptance_is_a_conflict(bucket, prefix, part_name):
    sources = open_sources()
    upload = sources.describe_object("eval_dataset", f"s3://shared/{prefix}/")
    obstore.put(bucket, f"{prefix}/{part_name}", b"ROWS")
    with pytest.raises(SwishpressError, match="changed or removed"):
        read_upload(sources, upload)


def test_prefix_over_size_or_object_limit_is_refused(prefix, monkeypatch):
    uri = f"s3://shared/{prefix}/"
    assert open_sources(max_upload_bytes=8).describe_object("dataset", uri).bytes == 8
    assert_refused(open_sources(max_upload_bytes=7), uri, "limit_exceeded", "has 8 bytes")
    replace_config(monkeypatch, "jobs.sources", max_object_count=1)
    assert_refused(open_sources(), uri, "limit_exceeded", "more than 1 objects")


def test_prefix_is_allowed_only_under_source_prefixes_and_outside_the_job_store(prefix):
    uri = f"s3://shared/{prefix}"
    assert open_sources(source_prefixes=[uri]).describe_object("dataset", uri).bytes == 8
    for sources, refused_uri in [
        (open_sources(source_prefixes=[uri]), "s3://shared/team/"),
        (open_sources(), f"{uri}/../"),
        (open_sources(), f"{uri}//"),
        (open_sources(store_url=uri), uri),
        (open_sources(store_url=uri), "s3://shared/team/"),
        (open_sources(store_url=uri), f"{uri}/jobs"),
    ]:
        assert_refused(sources, refused_uri, "invalid_request", "SWISHPRESS_SOURCE_PREFIXES")


def test_prefix_that_is_empty_or_names_a_model_is_refused(prefix):
    assert_refused(open_sources(), f"s3://shared/{prefix}/absent/", "invalid_request", "no readable object")
    assert_refused(open_sources(), f"s3://shared/{prefix}/", "invalid_request", "one object", field="model")
