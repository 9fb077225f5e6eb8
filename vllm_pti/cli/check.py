"""`vllm-pti check`."""

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("vllm_args", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [VLLM FLAGS]")
def check(vllm_args: tuple[str, ...]) -> None:
    """Prove that steering is right for MODEL on this machine, or exit with status 1.

    It takes the flags of `vllm serve`, and needs no vectors file.
    """
    from vllm_pti.launch import read_flags

    _, args = read_flags(list(vllm_args))

    from vllm import EngineArgs

    from vllm_pti.check.evidence import gather
    from vllm_pti.check.verdict import STOCK, findings

    found = list(findings(gather(EngineArgs.from_cli_args(args))))
    click.echo()
    for one in found:
        verdict = "ok" if one.passed else "FAULT"
        click.echo(f"{verdict:6}{one.name:38}error {one.error:.5f}, limit {one.limit:.5f}")
    if any(one.name == STOCK and not one.passed for one in found):
        raise click.ClickException("Unsteered, vLLM differs from transformers: nothing is proved.")
    if not all(one.passed for one in found):
        raise click.ClickException(f"Do not steer {args.model} with these flags on this machine.")
    click.echo(f"Steering is right for {args.model} with these flags on this machine.")
