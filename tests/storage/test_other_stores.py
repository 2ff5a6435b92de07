"""OBS and OSS, as a strict server on loopback plays them. Each name that a client looks up ends in `.localhost`."""

import socket

import pytest

from layerzero_ckpt import KeepLast
from layerzero_ckpt.errors import StorageError, UsageError
from layerzero_ckpt.io import s3_options
from layerzero_ckpt.io.stores import locate
from tests.rigs.plain import cli
from tests.rigs.stamped import load, save

pytestmark = pytest.mark.slow
OBS_HOST = "obs.cn-north-4.localhost"


@pytest.fixture
def bucket(s3_server, monkeypatch):
    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1" or host.endswith(".localhost"), host
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", pytest.importorskip("aiohttp").ThreadedResolver)
    name = s3_server.new_bucket(monkeypatch)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    return name


@pytest.mark.parametrize(
    ("scheme", "host", "mode"),
    [
        ("s3", OBS_HOST, "old listings"),
        ("obs", "store.localhost", "plain"),
        ("oss", "store.localhost", "rejects conditions"),
    ],
)
def test_an_endpoint_and_credentials_are_enough(scheme, host, mode, bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint.replace("127.0.0.1", host))
    root = f"{scheme}://{bucket}/run"
    with s3_server.mode("strict"), s3_server.mode(mode):
        save(root, 1, 2, 3, 4, keep=[KeepLast(3)])
        assert load(root) == 4
        assert locate(root).names() == [
            "iter_0000002",
            "iter_0000003",
            "iter_0000004",
            "latest_checkpointed_iteration.txt",
        ]
        assert cli("verify", root, "--json")[1]["path"] == f"{root}/iter_0000004"


@pytest.mark.parametrize(
    ("setting", "refusal"),
    [
        ("request_checksum_calculation = when_supported", "XAmzContentSHA256Mismatch"),
        ("s3 =\n  addressing_style = path", "SecondLevelDomainForbidden"),
    ],
)
def test_the_users_own_settings_win_and_the_server_refuses_botocores_defaults(
    setting, refusal, bucket, s3_server, monkeypatch, tmp_path
):
    endpoint = s3_server.endpoint.replace("127.0.0.1", OBS_HOST)
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n{setting}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr("layerzero_ckpt.io.remote.ATTEMPTS", 1)
    with s3_server.mode("strict"), pytest.raises(StorageError, match=refusal):
        locate(f"obs://{bucket}/file").replace_with(b"data")


@pytest.mark.parametrize("scheme", ["obs", "oss"])
def test_a_missing_endpoint_is_named(scheme, bucket, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(UsageError, match=f"Set AWS_ENDPOINT_URL .* such as https://{scheme}"):
        locate(f"{scheme}://{bucket}")


@pytest.mark.parametrize(
    ("scheme", "endpoint", "is_virtual", "has_checksums", "region"),
    [
        ("s3", "obs.cn-north-4.myhuaweicloud.com", True, False, "cn-north-4"),
        ("s3", "https://oss-cn-hangzhou-internal.aliyuncs.com", True, False, None),
        ("obs", "http://127.0.0.1:9000", False, False, None),
        ("s3", "https://ceph.localhost", False, False, None),
        ("s3", "https://s3.eu-west-1.amazonaws.com", False, True, None),
    ],
)
def test_the_settings_for_each_host(scheme, endpoint, is_virtual, has_checksums, region, bucket):
    """No client is made."""
    options = s3_options.for_store(scheme, {"endpoint_url": endpoint})
    assert options["client_kwargs"]["endpoint_url"] in (endpoint, f"https://{endpoint}")
    assert options["client_kwargs"]["endpoint_url"].startswith("http")
    assert options["client_kwargs"].get("region_name") == region
    assert ("s3" in options["config_kwargs"]) == is_virtual
    assert ("request_checksum_calculation" not in options["config_kwargs"]) == has_checksums


def test_a_store_without_tokens_for_its_pages_is_listed_whole_or_refused(bucket, s3_server):
    root = locate(f"s3://{bucket}/run")
    for name in "abcde":
        (root / name).replace_with(b"data")
    with s3_server.mode("old listings"):
        assert root.names() == list("abcde")
        with s3_server.mode("one page"), pytest.raises(StorageError, match="only the first page"):
            root.names()
        root.remove()
    assert root.stat() is None
