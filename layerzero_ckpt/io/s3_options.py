"""The settings with which s3fs reaches a store that is not Amazon's, given only its endpoint and credentials."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from layerzero_ckpt.errors import UsageError

# Huawei's and Alibaba's stores speak S3 too.
_EXAMPLE_ENDPOINTS = {
    "obs": "https://obs.cn-north-4.myhuaweicloud.com",
    "oss": "https://oss-cn-hangzhou.aliyuncs.com",
}
SCHEMES = ("s3", "s3a", *_EXAMPLE_ENDPOINTS)

_AMAZON_HOST = re.compile(r".*\.amazonaws\.com(\.cn)?")
_OBS_OR_OSS_HOST = re.compile(r"obs\..*|.*\.(myhuaweicloud\.(com|eu)|aliyuncs\.com)")
_REGION_IN_OBS_HOST = re.compile(r"obs\.([a-z]+-[a-z]+-[0-9]+)\.")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def for_store(scheme: str, given: Mapping[str, object]) -> dict[str, Any]:
    """Return the arguments of s3fs for a URL's scheme. What the user has set, anywhere, stays as it is.

    Raises:
        UsageError: The scheme names a store whose endpoint is not set.
        ImportError: s3fs is not installed.
    """
    import fsspec.config
    from botocore.config import Config
    from botocore.session import Session

    options: dict[str, Any] = {**fsspec.config.conf.get("s3", {}), **given}
    client = dict(options.get("client_kwargs") or {})
    session = options.get("session") or Session(profile=options.get("profile"))
    profile = session.get_scoped_config()
    endpoint = options.pop("endpoint_url", None) or client.get("endpoint_url") or _configured_endpoint(session)
    if not endpoint:
        _require_amazon(scheme)
        return options
    if "://" not in endpoint:  # as the stores' consoles show it
        endpoint = f"https://{endpoint}"
    client["endpoint_url"] = endpoint
    host = urlsplit(endpoint).hostname or ""
    config = dict(options.get("config_kwargs") or {})

    if not _AMAZON_HOST.fullmatch(host):
        # From 1.36 botocore adds a checksum that OBS and OSS refuse. Without it, it signs each body's SHA-256.
        for name in _CHECKSUM_SETTINGS:
            if name in Config.OPTION_DEFAULTS and name not in profile and f"AWS_{name.upper()}" not in os.environ:
                config.setdefault(name, "when_required")
    is_obs_or_oss = scheme in _EXAMPLE_ENDPOINTS or _OBS_OR_OSS_HOST.fullmatch(host)
    if is_obs_or_oss and not _is_address(host) and "addressing_style" not in profile.get("s3", {}):
        config["s3"] = {"addressing_style": "virtual", **config.get("s3", {})}  # they refuse a bucket in the path
    region = _REGION_IN_OBS_HOST.match(host)
    if region and not session.get_config_variable("region") and "region_name" not in config:
        client.setdefault("region_name", region[1])
    return {**options, "client_kwargs": client, "config_kwargs": config}


def _configured_endpoint(session: Any) -> str | None:
    """Return the endpoint in the AWS settings, in botocore's order. Asking a client would look for credentials."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    from_environment = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    endpoint: str | None = from_environment or services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    return endpoint


def _require_amazon(scheme: str) -> None:
    """Raise for another store's scheme: without an endpoint, its requests would go to Amazon."""
    if scheme in _EXAMPLE_ENDPOINTS:
        raise UsageError(
            f"{scheme}:// needs the store's endpoint.",
            remedy=f"Set AWS_ENDPOINT_URL to that of the bucket's region, such as {_EXAMPLE_ENDPOINTS[scheme]}, and "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to the store's keys.",
        )


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
