"""tensorkiln serve"""

import logging
import signal
import socket
from argparse import Namespace

from tensorkiln import api
from tensorkiln.cli import output
from tensorkiln.errors import Error
from tensorkiln.inference import cluster
from tensorkiln.runtime import host


def execute(args: Namespace) -> int:
    # Serve would try a replica that cannot start again and again, so the usual causes are ruled out here.
    with api.load(args.engine, args.weights, target=args.target, threads=args.threads) as engine:
        target, precision = engine.target, engine.precision
    try:
        socket.create_server((cluster.LOOPBACK, args.port)).close()
    except (OSError, OverflowError) as error:
        raise Error(f"cannot listen on port {args.port}: {error}\nChoose another --port.") from error
    threads = args.threads or host.thread_count()
    with cluster.connected(None, num_cpus=threads):
        from ray import serve

        from tensorkiln.inference.serving import application

        quiet = {"log_level": logging.ERROR, "enable_access_log": False}
        serve.start(http_options={"host": cluster.LOOPBACK, "port": args.port}, logging_config=quiet)
        app = application(
            args.engine,
            batch_size=args.batch_size,
            max_request_bytes=args.max_request_size,
            threads=threads,
            gpus=float(target.startswith("cuda")),
            weights=args.weights,
            target=target,
        )
        serve.run(app, logging_config=quiet)
        output.field("target", f"{target}, {precision}")
        output.field("serving", f"http://{cluster.LOOPBACK}:{args.port}/ until Ctrl-C")
        while True:
            signal.pause()
