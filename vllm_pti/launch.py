"""`vllm-pti serve`: `vllm serve`, with the flags that turn steering on."""

import os
from argparse import Namespace
from importlib.metadata import entry_points
from typing import Any

from vllm_pti.engine.names import check_version
from vllm_pti.errors import PTIError
from vllm_pti.settings import HOOKS, PLUGIN

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
# Where the defaults differ from those of `vllm serve`.
ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_MAX_N_SEQUENCES": "128"}
ENV |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # As the `vllm` command sets it.
FLAGS = {
    "host": "127.0.0.1",
    "allowed_origins": [],  # With vLLM's "*", any page in a browser could read the answers.
    "limit_mm_per_prompt": {"image": 64},
}


def enable_plugin() -> None:
    """VLLM_PLUGINS turns off every plugin that it leaves out, so it keeps those that were on."""
    groups = [f"vllm.{kind}_plugins" for kind in ("general", "platform", "stat_logger")]
    groups.append("vllm.io_processor_plugins")
    installed = ",".join(point.name for group in groups for point in entry_points(group=group))
    names = os.environ.get("VLLM_PLUGINS", installed).split(",")
    os.environ["VLLM_PLUGINS"] = ",".join(dict.fromkeys(filter(None, [*names, PLUGIN])))


def read_flags(vllm_args: list[str]) -> tuple[Any, Namespace]:
    """vLLM's `serve` command, and its arguments with the hooks among them."""
    os.environ.update(ENV | os.environ)
    check_version()

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    subparser = command.subparser_init(parser.add_subparsers(dest="subparser"))
    subparser.set_defaults(model=DEFAULT_MODEL, **FLAGS, **HOOKS)
    args = parser.parse_args(["serve", *vllm_args])
    args.model = args.model_tag or args.model
    configure_logging_from_args(args)
    command.validate(args)
    return command, args


def launch(vllm_args: list[str], vectors: list[str], default: bool, max_mb: int | None) -> None:
    enable_plugin()
    command, args = read_flags(vllm_args)
    if args.grpc:
        raise PTIError("vllm-pti does not work with --grpc, whose requests have no `pti` field.")

    from vllm import AsyncEngineArgs

    from vllm_pti.engine import startup

    settings = startup.read_settings(args.additional_config)
    settings.vectors += vectors
    settings.default |= default
    settings.max_request_mb = max_mb or settings.max_request_mb
    args.additional_config = {**args.additional_config, PLUGIN: settings.model_dump()}
    # The engine repeats these checks, but later, and under a page of traceback.
    startup.check_plugin()
    startup.load_catalog(settings, AsyncEngineArgs.from_cli_args(args).create_model_config())
    command.cmd(args)
