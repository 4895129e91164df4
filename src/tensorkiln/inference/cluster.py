"""Joining a Ray cluster, or starting one that stays on this machine and tells nobody."""

import importlib.util
import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorkiln.errors import Error

LOOPBACK = "127.0.0.1"
#: Despite its name, it holds on Linux too. With 0, Ray does not look for an outward address, and binds to loopback.
#: Ray reads it when it is imported.
_REACHABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def _keep_to_loopback() -> None:
    if "ray" in sys.modules and os.environ.get(_REACHABLE) != "0":
        raise Error(
            f"Ray was imported already, and would listen on every interface\nSet {_REACHABLE}=0 first."
        )
    os.environ[_REACHABLE] = "0"


@contextmanager
def sealed() -> Iterator[dict[str, str]]:
    """Nodes that are started in the block reach no other machine. It gives the user's own proxy settings.

    Even with usage reporting off, Ray's head asks the metadata services of three clouds where it is running. No
    setting stops that, so it gets a proxy that refuses everything: a port that is held, and not listened on.
    """
    _keep_to_loopback()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        proxy = f"http://{LOOPBACK}:{closed.getsockname()[1]}"
        settings = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": f"{LOOPBACK},localhost"}
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield {name: before.get(name, os.environ.get(name.upper(), "")) for name in settings}
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)


@contextmanager
def connected(address: str | None, **options: object) -> Iterator[None]:
    """To the cluster at `address`; or with none, to a new one with these options, which ends with the block."""
    if not importlib.util.find_spec("ray"):
        raise Error('this needs the `ray` extra\nInstall it with pip install ".[ray]".')
    with ExitStack() as stack:
        if address is None:
            options |= {
                "include_dashboard": False,
                "runtime_env": {"env_vars": stack.enter_context(sealed())},
            }
        elif head := re.fullmatch(r"([\w.-]+):(\d{1,5})", address):
            try:
                # Ray would go on trying.
                socket.create_connection((head[1], int(head[2])), timeout=10).close()
            except OSError as error:
                raise Error(f"cannot join Ray at {address}: {error}\nCheck `ray status`.") from error
            if head[1] in (LOOPBACK, "localhost"):
                _keep_to_loopback()
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise Error(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
        yield


def keep_replica_to_loopback() -> None:
    """Each replica of Serve opens a gRPC port on every interface, just after its constructor. No setting moves it."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", LOOPBACK)
        )
