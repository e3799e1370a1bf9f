"""Runs jobs and checks as Ray tasks. Workers read and write the storage themselves, and send back checksums."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from reloom.errors import ReloomError, StorageError
from reloom.storage.page_cache import sparing_the_cache
from reloom.storage.threads import Item, Result
from reloom.storage.urls import without_credentials

try:
    import ray
except ImportError:
    raise ReloomError("--ray needs Ray. Install reloom's `ray` extra.", code="dependency") from None

RETRIES = 5  # of a task whose worker or node died
# Ray asks a cloud's metadata server about any TPU that it finds.
LOCAL_NODE: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_TOKEN = secrets.token_hex()  # one for the process, since Ray remembers the first


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start within this block listen on loopback and contact no other address."""
    # Despite its name, this setting decides everywhere whether Ray routes to 8.8.8.8 to learn its address.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    settings["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN", _TOKEN)  # or Ray leaves one in ~/.ray
    with ExitStack() as patches:
        patches.enter_context(patch.dict(os.environ, settings))
        try:
            patches.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Even with no dashboard and no usage statistics, this server asks three clouds' metadata addresses
            # where it is. Tasks do not need it, and Ray has no setting that leaves it out.
            patches.enter_context(patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError):
            raise ReloomError(
                f"--ray local cannot keep Ray {ray.__version__} on loopback. Install Ray 2.61, "
                "or start a cluster yourself and give its address.",
                code="dependency",
            ) from None
        yield


@contextmanager
def connected(address: str, local_workers: int) -> Iterator["RayCluster"]:
    if ray.is_initialized():
        if address != "auto":
            raise ReloomError(
                'This process is connected to Ray already. Give ray="auto" to use that cluster.'
            )
        yield RayCluster()
        return
    with on_loopback() if address == "local" else nullcontext():
        try:
            _connect(address, local_workers)
            yield RayCluster()
        finally:
            ray.shutdown()


def _connect(address: str, local_workers: int) -> None:
    try:
        if address == "local":
            ray.init("local", num_cpus=local_workers, include_dashboard=False, **LOCAL_NODE, **_QUIET)
            return
        if address != "auto":
            head = urlsplit(address if "://" in address else f"//{address}")
            if not (head.hostname and head.port):
                raise ValueError("give HOST:PORT, auto or local")
            socket.create_connection((head.hostname, head.port), timeout=10).close()  # Ray tries for minutes
        ray.init(address, **_QUIET)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ReloomError(without_credentials(f"--ray {address} cannot be used: {_brief(error)}.")) from None


class RayCluster:
    def run(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[tuple[Item, Result]]:
        # Spread, because a job is bound by its node's network long before its node's cores run out.
        task: Any = ray.remote(max_retries=RETRIES, scheduling_strategy="SPREAD")(_outcome)
        waiting = iter(items)
        running: dict[Any, Item] = {}
        try:
            while True:
                room = 4 * max(8, int(ray.cluster_resources().get("CPU", 0))) - len(running)
                running |= {task.remote(work, item): item for item in islice(waiting, max(0, room))}
                if not running:
                    return
                ray.wait(list(running))
                ready, _ = ray.wait(list(running), num_returns=len(running), timeout=0)
                for reference in ready:
                    item, (result, error) = running.pop(reference), ray.get(reference)
                    if error:
                        raise error
                    yield item, result
        except ray.exceptions.RayError as error:
            raise StorageError(without_credentials(f"Ray could not run a job: {_brief(error)}.")) from None
        finally:
            with suppress(ray.exceptions.RayError):
                for reference in running:
                    ray.cancel(reference)
                if running:  # so that none writes while the caller cleans up
                    ray.wait(list(running), num_returns=len(running), timeout=30)


def _outcome(work: Callable[[Item], Result], item: Item) -> tuple[Result | None, Exception | None]:
    """Errors are returned, since Ray would wrap a raised one in a traceback."""
    try:
        with sparing_the_cache():
            return work(item), None
    except (ReloomError, OSError) as error:
        return None, error


def _brief(error: Exception) -> str:
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()[:300].rstrip(".")
