"""As much of Google Cloud Storage's XML API as the `object_store` crate uses: gcs_server.py TOKEN.

That API is nearly S3's, so moto serves it. This file adds what moto lacks: generations and the
conditions on them, copies, a check of the bearer token, and 404 for deleting what is not there.
It prints the port that it listens on.
"""

import io
import itertools
import logging
import sys
import threading
from urllib.parse import quote, unquote

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

# The generation of an object that does not exist, as a condition names it.
ABSENT = "0"


def error(status, code):
    return Response(f"<Error><Code>{code}</Code></Error>", status, content_type="application/xml")


class GoogleShim:
    def __init__(self, token):
        self.moto = create_backend_app("s3")
        self.token = token
        self.generations = {}
        self.next_generation = itertools.count(1_700_000_000_000_000)
        # One request at a time, so that a condition still holds when its write is made.
        self.lock = threading.Lock()

    @Request.application
    def __call__(self, request):
        # A slow client must not hold the lock, and a body that is cut short must raise before any write.
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        with self.lock:
            refusal = self.refusal(request)
            if refusal is not None:
                return refusal
            response = self.ask_moto(request)
            if response.status_code < 300:
                self.track_generation(request, response)
            return response

    def refusal(self, request):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme == "Bearer" and token != self.token:
            return error(401, "AuthenticationRequired")
        generation = self.generations.get(request.path, ABSENT)
        if request.headers.get("x-goog-if-generation-match", generation) != generation:
            return error(412, "PreconditionFailed")
        if request.args.get("generation", generation) != generation:
            return error(404, "NoSuchKey")
        if request.method == "DELETE" and names_an_object(request) and generation == ABSENT:
            return error(404, "NoSuchKey")
        return None

    def ask_moto(self, request):
        # The crate escapes all but letters and digits, and moto does not unescape a bucket's name.
        raw_path, mark, query = request.environ["RAW_URI"].partition("?")
        request.environ["RAW_URI"] = quote(unquote(raw_path)) + mark + query
        source = request.headers.get("x-goog-copy-source")
        if source is not None:
            request.environ["HTTP_X_AMZ_COPY_SOURCE"] = quote(unquote(source))
        for name, value in list(request.environ.items()):
            if name.startswith("HTTP_X_GOOG_META_"):
                request.environ[name.replace("GOOG", "AMZ", 1)] = value
        response = Response.from_app(self.moto, request.environ, buffered=True)
        for name, value in list(response.headers):
            if name.startswith("x-amz-meta-"):
                response.headers[name.replace("amz", "goog", 1)] = value
        # The reply to HEAD has no body, and must keep the object's length.
        response.automatically_set_content_length = request.method != "HEAD"
        return response

    def track_generation(self, request, response):
        is_completion = request.method == "POST" and "uploadId" in request.args
        is_put = request.method == "PUT" and names_an_object(request)
        if is_put or is_completion:
            self.generations[request.path] = str(next(self.next_generation))
        if request.method == "DELETE" and names_an_object(request):
            del self.generations[request.path]
        if request.path in self.generations:
            response.headers["x-goog-generation"] = self.generations[request.path]


def names_an_object(request):
    """As opposed to a bucket, or to an upload in parts."""
    _bucket, _, key = request.path.removeprefix("/").partition("/")
    return key != "" and "uploadId" not in request.args


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, GoogleShim(sys.argv[1]), threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()
