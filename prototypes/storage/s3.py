"""S3 clients, and the requests for which s3fs needs more permissions or more memory than necessary."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import fsspec

from prototypes.storage.failures import get_http_status

MAX_CONNECTION_COUNT = 64  # Of one client.
_INSTANCE_ROLE_PROVIDER = "iam-role"
_filesystems: dict[str, Any] = {}
_filesystems_lock = threading.Lock()


def get_filesystem(options: Mapping[str, Any]) -> Any:
    """Return the s3fs file system for `options` and the current AWS variables. Other libraries do not share it."""
    variables = [(name, os.environ[name]) for name in os.environ if name.startswith("AWS_")]
    allow_instance_role = _is_instance_role_allowed()
    cache_key = repr((os.getpid(), options, variables, allow_instance_role))
    with _filesystems_lock:
        if cache_key not in _filesystems:
            _filesystems[cache_key] = _create_filesystem(options, allow_instance_role)
        return _filesystems[cache_key]


def _is_instance_role_allowed() -> bool:
    """Without other credentials botocore probes the EC2 metadata address, which is a default only on a cluster."""
    is_on_cluster = os.environ.get("RAY_ADDRESS", "") not in ("", "local") or "RAY_JOB_ID" in os.environ
    return is_on_cluster or "AWS_EC2_METADATA_DISABLED" in os.environ  # botocore applies the variable's value.


def _create_filesystem(options: Mapping[str, Any], allow_instance_role: bool) -> Any:
    from aiobotocore.session import AioSession  # A slow import, which commands on local files do not need.

    # fsspec's configuration would otherwise be replaced, not extended.
    configured_options = {**fsspec.config.conf.get("s3", {}), **options}
    client_config = {"max_pool_connections": MAX_CONNECTION_COUNT, **configured_options.get("config_kwargs", {})}
    options = {**options, "config_kwargs": client_config}
    filesystem = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, **options)
    if not allow_instance_role and filesystem.session is None:
        session = AioSession(**filesystem.kwargs)
        session.get_component("credential_provider").remove(_INSTANCE_ROLE_PROVIDER)
        filesystem = fsspec.filesystem(
            "s3", use_listings_cache=False, skip_instance_cache=True, session=session, **options
        )
    return filesystem


def get_details(filesystem: Any, path: str) -> dict[str, Any]:
    """Describe an object or a prefix, with credentials that may be limited to `PREFIX/*`.

    Args:
        filesystem: An s3fs file system.
        path: `BUCKET` or `BUCKET/KEY`.

    Returns:
        `type` and `size` as in fsspec, and the `ETag` of an object.

    Raises:
        FileNotFoundError: There is neither such an object nor an object below such a prefix.
        PermissionError: The credentials allow neither to read the object nor to list the prefix.
    """
    bucket, key, _ = filesystem.split_path(path)
    request = partial(filesystem.call_s3, Bucket=bucket, **filesystem.req_kw)
    head_status = None
    if key:
        try:
            response = request("head_object", Key=key)
        except OSError as error:
            # A HEAD response has no body, so the cause of a 400 or 403 is known only from the listing below.
            head_status = get_http_status(error)
            if head_status not in (400, 403, 404):
                raise
        else:
            return {"type": "file", "size": response["ContentLength"], "ETag": response.get("ETag", "")}
    try:
        page = request("list_objects_v2", Prefix=f"{key}/" if key else "", MaxKeys=1)
    except PermissionError:
        if head_status == 404:
            raise FileNotFoundError(path) from None
        raise
    if page.get("Contents") or not key:
        return {"type": "directory", "size": 0}
    if head_status != 404:  # An object that may be listed but not read must not be reported as missing.
        try:
            objects = request("list_objects_v2", Prefix=key, MaxKeys=1).get("Contents", [])
        except PermissionError:  # `key` is the prefix to which the credentials are limited.
            objects = []
        if objects and objects[0]["Key"] == key:
            return _describe_listed_object(objects[0])
    raise FileNotFoundError(path)


def walk_prefix(
    filesystem: Any, directory: str, start: str, call_with_retries: Callable[..., Any], after: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the relative path and the details of the objects below `directory`, in key order.

    Args:
        filesystem: An s3fs file system.
        directory: `BUCKET` or `BUCKET/PREFIX`.
        start: Only relative paths that begin with this are listed.
        call_with_retries: Makes the request for one page.
        after: Only relative paths that sort after this are listed.
    """
    bucket, key, _ = filesystem.split_path(directory)
    prefix = f"{key}/" if key else ""
    request = {"Bucket": bucket, "Prefix": prefix + start, **filesystem.req_kw}
    if after:
        request["StartAfter"] = prefix + after
    while True:
        page = call_with_retries(partial(filesystem.call_s3, "list_objects_v2", **request))
        for listed_object in page.get("Contents", ()):
            if not listed_object["Key"].endswith("/"):  # A directory marker.
                yield listed_object["Key"].removeprefix(prefix), _describe_listed_object(listed_object)
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def _describe_listed_object(listed_object: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "file", "size": listed_object["Size"], "ETag": listed_object["ETag"]}
