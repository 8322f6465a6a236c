"""The entries for Requests. Any process."""

import requests

from stoker.compiler.registry import UNLOOPED, WAITS, Guard, Only, Returns, define, define_methods
from stoker.introspect.libraries import package_of


class _PlainSession(Guard):
    """Fails after `requests_cache` and the like, which link one request to the next."""

    def holds(self) -> bool:
        session = requests.sessions.Session
        parts = session, session.request, session.send, requests.adapters.HTTPAdapter.send
        return all(package_of(part) == "requests" for part in parts)


# A request with a body may not be repeated.
_NO_BODY = tuple(Only(name, None) for name in ("data", "json", "files"))
define(requests, "get", WAITS, returns=Returns.NEW, requires=_NO_BODY, guard=_PlainSession([]))
define_methods([requests.Response], "json raise_for_status", UNLOOPED, returns=Returns.NEW)
