"""A bucket, or a folder with the same methods, that a test fills and inspects by other means than ours."""

import contextlib
import json
import uuid

import boto3
import botocore.config
import pytest

from stores import environment, servers


class Store:
    """`url` is the root, and `options` are the `storage_options` that reach it."""

    def url_of(self, key):
        return f"{self.url}/{key}"

    def upload(self, folder, prefix=""):
        """Copies the files in and under `folder`. Each key is `prefix` and then the file's relative path."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(prefix + path.relative_to(folder).as_posix(), path.read_bytes())

    def download(self, folder, prefix=""):
        """The reverse of `upload`."""
        for key in self.keys(prefix):
            path = folder / key.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))

    def clear(self, prefix=""):
        for key in self.keys(prefix):
            self.delete(key)


class Folder(Store):
    scheme = "file"
    options = None
    proxy = None

    def __init__(self, path):
        self.path = path
        self.url = str(path)

    def put(self, key, content):
        path = self.path / key
        path.parent.mkdir(parents=True, exist_ok=True)
        # As in a bucket, a new object takes the old one's place.
        path.unlink(missing_ok=True)
        path.write_bytes(content)

    def get(self, key):
        return (self.path / key).read_bytes()

    def delete(self, key):
        (self.path / key).unlink()

    def keys(self, prefix=""):
        keys = [path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()]
        return sorted(key for key in keys if key.startswith(prefix))

    def unfinished_uploads(self):
        """None: a folder's temporary files show among its keys."""
        return []


class Bucket(Store):
    """Its methods go straight to the server through boto3, so `proxy` sees only the client under test."""

    def __init__(self, scheme, server_port, proxy):
        environment.require_loopback()
        self.scheme = scheme
        self.proxy = proxy
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"{scheme}://{self.name}"
        config = botocore.config.Config(
            signature_version="s3v4",
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{server_port}", config=config)
        self.client.create_bucket(Bucket=self.name)

    @property
    def options(self):
        if self.scheme == "gs":
            return {
                "google_base_url": self.proxy.url,
                "google_bearer_token": environment.BEARER_TOKEN,
                "allow_http": "true",
            }
        return {
            "aws_endpoint_url": self.proxy.url,
            "aws_region": environment.REGION,
            "aws_access_key_id": environment.ACCESS_KEY,
            "aws_secret_access_key": environment.SECRET_KEY,
            "allow_http": "true",
        }

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        keys = []
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            keys.extend(item["Key"] for item in page.get("Contents", []))
        return sorted(keys)

    def unfinished_uploads(self):
        """The keys of the uploads in parts that were neither completed nor aborted."""
        listing = self.client.list_multipart_uploads(Bucket=self.name)
        return sorted(upload["Key"] for upload in listing.get("Uploads", []))

    def make_public(self):
        """Lets anyone read and list, with no credentials."""
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"],
        }
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        self.client.put_bucket_policy(Bucket=self.name, Policy=json.dumps(policy))


_ENDPOINT_VARIABLES = {"s3": ["AWS_ENDPOINT_URL", "RUNAI_STREAMER_S3_ENDPOINT"], "gs": ["GOOGLE_BASE_URL"]}


@contextlib.contextmanager
def new_bucket(scheme, server_port, slow=False):
    """An empty bucket behind a proxy of its own, at which the environment points meanwhile."""
    with servers.proxy(server_port, slow) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in _ENDPOINT_VARIABLES[scheme]:
            patch.setenv(name, proxy.url)
        bucket = Bucket(scheme, server_port, proxy)
        with contextlib.closing(bucket.client):
            yield bucket
            bucket.clear()
