"""The tests' one HTTP client, for servers that they started on 127.0.0.1."""

import json
import socket

import requests
import urllib3

PATIENCE = 400  # Seconds. Only a hang, never a slow machine, should use it up.
CUT_OFF = (OSError, urllib3.exceptions.HTTPError)  # No server is there, or it went away.
TIMED_OUT = (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(port, path, body=None, *, query=None, timeout=PATIENCE, **headers):
    """Sends a GET, or a POST of `body` as JSON unless it is bytes.

    Whatever its `status`, the response is an open file. Closing it hangs up.
    """
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        return session.request(
            "GET" if body is None else "POST",
            f"http://127.0.0.1:{port}{path}",
            params=query,
            data=body if isinstance(body, bytes | None) else json.dumps(body),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **headers},
            timeout=(PATIENCE, timeout),
            stream=True,
        ).raw


def messages(response):
    """Yields the JSON of a whole reply, or of each event of a stream as it arrives."""
    lines = (line.removeprefix(b"data: ") for line in response)
    return (json.loads(line) for line in lines if line.startswith(b"{"))


def page(port, path, **query):
    """The text of a page, which is empty unless the server answers with status 200."""
    try:
        with fetch(port, path, query=query) as response:
            return response.read().decode() if response.status == 200 else ""
    except CUT_OFF:
        return ""
