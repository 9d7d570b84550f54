"""The imports and the warm-up that the fork server does once, on behalf of all its children."""

import gc
import importlib
import io
import pkgutil
import tempfile
from contextlib import closing, redirect_stdout

import settleq
from settleq.cli.main import app
from tests.support.commands import build_admit, build_open, build_settle
from tests.support.ledger import LedgerHarness

_LIBRARIES = (
    "cryptography.hazmat.primitives.ciphers.aead",
    "sqlalchemy.dialects.postgresql.psycopg",
    "tests.support.processes",
)
_EXCLUDED_PREFIXES = ("settleq.__main__", "settleq.mcp", "settleq.testing")


def import_modules():
    module_names = [module.name for module in pkgutil.walk_packages(settleq.__path__, "settleq.")]
    for name in (*_LIBRARIES, *module_names):
        if not name.startswith(_EXCLUDED_PREFIXES):
            importlib.import_module(name)


def fill_caches():
    """Run one operation, so that no child repeats the first-use imports and compilations."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(LedgerHarness(f"sqlite:///{directory}/ledger.db")) as ledger,
    ):
        _, admitted = ledger.send_batch(build_open(), build_admit("a"))
        ledger.send_batch(build_settle("a", admitted), b"malformed")
        ledger.instance.sweep_waiters()
        with redirect_stdout(io.StringIO()):
            app(["log", "w", "--database-url", ledger.url], standalone_mode=False)
        ledger.verify()


import_modules()
fill_caches()
# A collection in a child would copy every page that holds these objects.
gc.collect()
gc.freeze()
