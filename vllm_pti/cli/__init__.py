"""The `vllm-pti` command. Each subcommand imports what it needs, so that `--help` is instant."""

from typing import Any

import click

from vllm_pti.cli.bench import bench
from vllm_pti.cli.check import check
from vllm_pti.cli.evaluate import evaluate
from vllm_pti.cli.serve import serve
from vllm_pti.cli.vectors import calibrate, extract, import_, inspect


class Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        from vllm_pti.errors import PTIError

        try:
            return super().invoke(context)
        except PTIError as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] not in ("vllm", "torch"):
                raise
            from vllm_pti.engine.names import RELEASES

            cause = f"This command needs vLLM {' or '.join(RELEASES)}. Install one beside vllm-pti."
            raise click.ClickException(cause) from None


@click.group(
    cls=Group, commands=[serve, check, extract, calibrate, import_, inspect, evaluate, bench]
)
@click.version_option(package_name="vllm-pti")
def main() -> None:
    """Steer vision-language models on vLLM away from objects that are not in the picture."""
