"""`vllm-pti serve`."""

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--vectors",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A vectors file to load. Repeat it for more; the first replaces the default.",
)
@click.option("--pti-default", is_flag=True, help='Steer unless a request says "pti": false.')
@click.option(
    "--max-request-mb",
    type=click.IntRange(1),
    help="The limit on a request's body, and on its downloads.  [default: 128]",
)
@click.argument("vllm_args", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL] [VLLM FLAGS]")
def serve(
    vectors: tuple[str, ...],
    pti_default: bool,
    max_request_mb: int | None,
    vllm_args: tuple[str, ...],
) -> None:
    """Run vLLM's OpenAI-compatible server, with steering.

    It takes every flag of `vllm serve`. MODEL defaults to SmolVLM-500M-Instruct.
    """
    from vllm_pti.launch import launch

    launch(list(vllm_args), list(vectors), pti_default, max_request_mb)
