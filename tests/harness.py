"""Ways to run the product and watch it: the command, the counting store, and a child with no rights."""

import contextlib
import io
import itertools
import json
import tempfile
import textwrap
from pathlib import Path

from support import python
from tensorpack_rs import _native
from tensorpack_rs._cli import main


def command(*arguments, code=0):
    """What `tensorpack-rs` printed, parsed if it is JSON. It must exit with `code`."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        found = main([*map(str, arguments)])
    assert found == code, printed.getvalue()
    return json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()


def upload(url, content):
    file = _native.OutputFile(_native.Location(url, {}))
    file.write(content)
    file.publish()
    return url


def objects(store):
    return [name for name, _ in _native.Location(store.url, {}).entries()]


def reads(store):
    """The reads since the last look at the store."""
    return [request for request in store.take_requests() if request.method == "read"]


def bytes_in(requests):
    return sum(request.stop - request.start for request in requests)


def assert_each_byte_once(requests):
    ranges = sorted((request.url, request.start, request.stop) for request in requests)
    assert ranges
    for earlier, later in itertools.pairwise(ranges):
        assert earlier[0] != later[0] or earlier[2] <= later[1], (earlier, later)


@contextlib.contextmanager
def public_folder():
    """Unlike pytest's folders, one that any user can reach."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def python_without_root(code, *arguments):
    """No permission stops root, so the child gives that up once it has loaded all that it needs."""
    prelude = """
        import gettext, locale, shutil, warnings
        import tensorpack_rs._convert.conversion
        from tensorpack_rs import *
        from tensorpack_rs._cli import main
        owner = os.geteuid()
        os.seteuid(owner or 65534)

        def chmod(path, mode):
            os.seteuid(owner)
            os.chmod(path, mode)
            os.seteuid(owner or 65534)
    """
    return python(textwrap.dedent(prelude) + textwrap.dedent(code), *arguments)
