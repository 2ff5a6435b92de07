"""A bucket on an S3 server on loopback: MinIO, or the one that S3_TEST_ENDPOINT names in its place, and moto's.

tests/conftest.py offers these fixtures to every test.
"""

import os
import urllib.parse
import uuid

import pytest

from tests.rigs import minio

SECRET = "dummy-secret-4711"


@pytest.fixture(
    scope="module", params=["minio", pytest.param("moto", marks=[pytest.mark.exhaustive] if minio.PROGRAM else [])]
)
def endpoint(request, tmp_path_factory):
    if request.param == "moto":
        yield request.getfixturevalue("s3_server").endpoint
    elif given := os.environ.get("S3_TEST_ENDPOINT"):
        assert urllib.parse.urlparse(given).hostname == "127.0.0.1"
        yield given
    else:
        with minio.serving(tmp_path_factory.mktemp("minio"), "dummy", SECRET) as started:
            yield started


class Bucket:
    """boto3 is the witness."""

    def __init__(self):
        self.client, self.name = pytest.importorskip("boto3").session.Session().client("s3"), uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}/my run"

    def objects(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"].removeprefix("my run/") for page in pages for item in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=f"my run/{key}")

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(endpoint, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    (tmp_path / "credentials").write_text(f"[trainer]\naws_access_key_id=dummy\naws_secret_access_key={SECRET}\n")
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_PROFILE": "trainer",
        "AWS_DEFAULT_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    return Bucket()
