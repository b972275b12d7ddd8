"""A Nearside proxy for the length of a `with` block, and the options that lead each client to it.

with nearside.Proxy() as proxy:
    polars.scan_parquet("s3://lake/events/*.parquet", storage_options=proxy.storage_options()).collect()

In a notebook, with no options at all:

proxy = nearside.Proxy(environment=True).start()
polars.scan_parquet("s3://lake/events/*.parquet").collect()
proxy.report()
"""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

from . import _claims, _history
from ._launch import StartError
from ._process import Process
from ._results import Answer, Options, Text
from ._settings import Settings

__all__ = ["Proxy", "StartError"]

# Any region will do: the proxy finds each bucket's own.
_REGION = "us-east-1"


class Proxy:
    """Fronts the store that this process would reach, as `nearside run` does.

    Keywords are its flags, such as `upstream="gs://lake"`, `max_age="1h"` or `snapshot=True`. `settings` takes any other
    by its dotted name, such as `{"freshness.range_max_age": "1m"}`. `None` leaves one unset, and a list gives several
    values.

    The options carry a key that this proxy made up, and that it serves with the credentials of this process. It refuses
    other keys unless `other_keys="accept"`, and an unsigned request goes to the store unsigned.

    With `environment=True`, `os.environ` has the variables that `run` gives its command until the proxy stops, so the
    clients that are made meanwhile need no options. They hold for every thread. If several proxies set them, the
    newest has its way. Start before the first read: Polars keeps the first client that it makes for a bucket, and
    boto3's default session keeps the first credentials that it finds.
    """

    def __init__(
        self, settings: Mapping[str, object] | None = None, *, environment: bool = False, **flags: object
    ) -> None:
        self._settings = Settings(settings or {}, flags, environment)
        self._ticket: _claims.Ticket | None = None
        self._latest: Process | None = None
        self._final_report = Text()

    def start(self) -> Proxy:
        """For notebooks, where a `with` block cannot span cells. It ends with `stop`, or with this process.

        The cell may be run again. Starts with equal settings and an equal environment share one running proxy, unless
        they are snapshots. Otherwise the earlier proxy for that store ends when the last variable that holds it or its
        options is given another value, and clients that were made from it must be made again.
        """
        return self._start(is_block=False)

    def _start(self, *, is_block: bool) -> Proxy:
        if self._is_running():
            return self
        # If its process was killed, that has still to be cleared away.
        self.stop()
        self._ticket = _claims.take(self._settings, self, is_block=is_block)
        self._latest = self._ticket.claim.process
        try:
            _history.replace_outputs(_without_outdated_claim)
            if self._latest.notices:
                warnings.warn(self._latest.notices, stacklevel=3)
        except BaseException:
            # A warning may be set to raise, and the caller then has nothing that it could stop.
            self.stop()
            raise
        return self

    def stop(self) -> str:
        """Returns the proxy's log and its report.

        A proxy that another start shares, or that this process has inherited by a fork, goes on running. The result is
        then its report so far.
        """
        ticket, self._ticket = self._ticket, None
        if ticket is None:
            return Text()
        self._final_report = Text()
        report = _claims.release(ticket.claim)
        if report is None:
            # Whoever else has the proxy may end it at any moment.
            with contextlib.suppress(OSError):
                report = ticket.claim.process.report_so_far()
        self._final_report = Text(report or "")
        return self._final_report

    def __enter__(self) -> Proxy:  # noqa: PYI034 (`Self` needs Python 3.11)
        return self._start(is_block=True)

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        if self._is_running():
            state = f"running at {self.endpoint}, status page at {self.admin_url}"
        else:
            state = "stopped" if self._latest else "not started"
        return f"<{self._settings.as_python()}: {state}>"

    @property
    def endpoint(self) -> str:
        return self._process().endpoint

    @property
    def admin_url(self) -> str:
        return self._process().admin_url

    def storage_options(self) -> dict[str, str]:
        """For Polars, deltalake, Lance and obstore."""
        process = self._process()
        options = self._options(
            aws_endpoint_url=process.endpoint,
            aws_access_key_id=process.key,
            aws_secret_access_key=process.secret,
            aws_region=_REGION,
            aws_allow_http="true",
            aws_virtual_hosted_style_request="false",
        )
        # This variable beats the endpoint above, and only the option of its own name beats it. Older versions of these
        # clients know neither.
        if "AWS_ENDPOINT_URL_S3" in os.environ:
            options["aws_endpoint_url_s3"] = process.endpoint
        return options

    def fsspec_options(self) -> dict[str, str]:
        """For `s3fs.S3FileSystem(**options)`, and the `storage_options` of pandas, Dask and xarray."""
        process = self._process()
        return self._options(endpoint_url=process.endpoint, key=process.key, secret=process.secret)

    def boto3_options(self) -> dict[str, str]:
        """For `boto3.client("s3", **options)`."""
        process = self._process()
        return self._options(
            endpoint_url=process.endpoint,
            aws_access_key_id=process.key,
            aws_secret_access_key=process.secret,
            region_name=_REGION,
        )

    def pyarrow_options(self) -> dict[str, str]:
        """For `pyarrow.fs.S3FileSystem(**options)`."""
        process = self._process()
        return self._options(
            endpoint_override=process.endpoint, region=_REGION, access_key=process.key, secret_key=process.secret
        )

    def gdal_options(self) -> dict[str, str]:
        """For `gdal.config_options(options)`, from GDAL 3.11. They leave TLS on for every other host."""
        process = self._process()
        # pyogrio takes no subclass of dict, so these options do not count as a reference to the proxy.
        return {
            "AWS_S3_ENDPOINT": process.endpoint,
            "AWS_VIRTUAL_HOSTING": "FALSE",
            "AWS_ACCESS_KEY_ID": process.key,
            "AWS_SECRET_ACCESS_KEY": process.secret,
        }

    def duckdb_secret(self) -> str:
        """A statement for `connection.execute`."""
        return self._process().duckdb_secret

    def stats(self) -> Any:
        """What `nearside stats --json` prints. It is shown as `nearside stats` prints it."""
        return self._ask("stats")

    def explain(self, name: str | None = None) -> Any:
        """What `nearside explain --json` prints, for all requests or for one `s3://BUCKET/KEY`. It is shown as text."""
        if name is not None and not name.startswith("s3://"):
            raise ValueError(f"{name!r} names no object: expected s3://BUCKET/KEY, whatever the store")
        return self._ask("explain", name)

    def report(self) -> str:
        """While the proxy runs, its statistics and advice so far. Afterwards, what `stop` returned."""
        process = self._process()
        return Text(process.report_so_far()) if self._ticket else self._final_report

    def _ask(self, what: str, name: str | None = None) -> Answer:
        process = self._process()
        if not self._is_running():
            raise ConnectionError("the proxy has stopped: report() has its last report")
        # The text comes first, because the program's message about a bad name says more than a status does.
        text = process.text(what, name)
        answer = Answer(process.data(what, name))
        answer.text = text
        return answer

    def _options(self, **values: str) -> Options:
        options = Options(values)
        options.ticket = self._ticket
        return options

    def _process(self) -> Process:
        if self._latest is None:
            # This kind of error lets `hasattr(proxy, "endpoint")` and a notebook's inspector do their work.
            raise AttributeError("the proxy has not been started: call start(), or use it in a `with` block")
        return self._latest

    def _is_running(self) -> bool:
        return self._ticket is not None and self._process().is_running()


def _without_outdated_claim(value: object) -> object:
    """What a notebook's history may keep of a value, so that it holds no outdated proxy."""
    if isinstance(value, Proxy) and _is_outdated(value._ticket):
        return Text(f"<{value._settings.as_python()}: dropped from the history by a later start>")
    if isinstance(value, Options) and _is_outdated(value.ticket):
        return dict(value)
    return value


def _is_outdated(ticket: object) -> bool:
    return isinstance(ticket, _claims.Ticket) and ticket.claim.is_outdated
