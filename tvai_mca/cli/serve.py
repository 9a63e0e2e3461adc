"""`tvai-mca serve`: vLLM's OpenAI-compatible server, with our attention."""

import os
from argparse import Namespace

from tvai_mca.cli.model import given_settings
from tvai_mca.vllm import engine_options

# On one machine, the sockets between vLLM's own processes stay on the loopback address too.
_AMONG_PROCESSES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def run(options: Namespace) -> None:
    ours = engine_options(preset=options.preset, **given_settings(options))

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser, command = FlexibleArgumentParser(prog="tvai-mca"), ServeSubcommand()
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    serve.set_defaults(host="127.0.0.1", worker_cls=ours["worker_cls"])
    args = parser.parse_args(["serve", options.model, *options.passed_on])
    args.additional_config = args.additional_config | ours["additional_config"]
    if args.nnodes == 1 and args.distributed_executor_backend != "ray":
        for name, value in _AMONG_PROCESSES.items():
            os.environ.setdefault(name, value)
    configure_logging_from_args(args)
    command.validate(args)
    command.cmd(args)
