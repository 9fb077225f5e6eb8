"""A run's ratios, as a table and as plot.png."""

from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from vllm_pti.bench.results import Comparison, Results

RATIOS = {
    "tokens_per_second": "throughput",
    "ttft_median": "first token",
    "ttft_p99": "first token, p99",
    "itl_median": "between tokens",
    "itl_p99": "between tokens, p99",
}
SHARES = {"prefix_hit_rate": "prefix hits", "peak_kv_use": "peak KV use"}
TICKS = (0.25, 0.5, 1, 2, 4)  # A ratio beyond these is written out.
CAPTION = "vllm-pti as a multiple of stock vLLM, with 95% intervals over rounds"


def ratio(found: Comparison | None) -> str:
    if not (found and found.ratio):
        return "n/a"
    value, low, high = found.ratio.value, found.ratio.low, found.ratio.high
    return f"{value:.3f}" + (f" [{low:.2f}, {high:.2f}]" if low else "")


def print_tables(results: Results) -> None:
    times = Table("", *RATIOS.values(), caption=CAPTION)
    shares = Table("", "tokens/s", *SHARES.values(), "edit's time", caption="stock → vllm-pti")
    for name, row in results.comparisons.items():
        times.add_row(name, *(ratio(row.get(figure)) for figure in RATIOS))
        speed, found = row["tokens_per_second"], map(row.get, SHARES)
        shares.add_row(
            name,
            f"{speed.stock:.1f} → {speed.plugin:.1f}",
            *(f"{one.stock:.1%} → {one.plugin:.1%}" if one else "n/a" for one in found),
            f"{row['edit_share'].plugin:.2%}",
        )
    Console().print(times, shares)


def plot(results: Results, path: Path) -> None:
    rows = results.comparisons
    page = Figure(figsize=(16, 1.5 + 0.3 * len(rows)), layout="constrained")
    page.suptitle(f"{results.setup.model} on {results.setup.device}: {CAPTION}", parse_math=False)
    panels = page.subplots(1, len(RATIOS), sharey=True)
    for panel, (figure, title) in zip(panels, RATIOS.items(), strict=True):
        panel.set(title=title, xscale="log", xlim=(TICKS[0], TICKS[-1]))
        panel.set_xticks(TICKS, map(str, TICKS))
        panel.minorticks_off()
        panel.axvline(1, color="grey")
        panel.grid(alpha=0.3)
        for place, row in enumerate(rows.values()):
            found = row[figure].ratio if figure in row else None
            if found and found.value and TICKS[0] < found.value < TICKS[-1]:
                panel.plot([found.low, found.high], [place] * 2, "C0-", found.value, place, "C0o")
            elif found:
                panel.text(1.1, place, ratio(row[figure]), va="center", size="x-small")
    panels[0].set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows), -1))
    page.savefig(path)
