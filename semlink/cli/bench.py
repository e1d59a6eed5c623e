"""`semlink bench`."""

from typing import TYPE_CHECKING

import click

from semlink.cli import options
from semlink.cli.output import print_report
from semlink.errors import InputError

if TYPE_CHECKING:
    from semlink.benchmark.rows import BenchmarkRow


@click.command(epilog='Example: semlink bench --case "5 words" --case channel')
@click.option("--case", "patterns", multiple=True, help="Run only the cases whose names contain this text.")
@click.option(
    "--seconds",
    "duration_s",
    type=click.FloatRange(0.01, 600),
    default=2.0,
    show_default=True,
    help="The duration of each measurement.",
)
@options.json_option
def bench(patterns: tuple[str, ...], duration_s: float, as_json: bool) -> None:
    """Benchmark the link against LitServe, and the channel against Sionna. All cases take about 15 minutes."""
    import numpy as np

    from semlink.benchmark.cases import generate_cases
    from semlink.benchmark.serving import benchmark_serving
    from semlink.inference.link import Link

    def is_selected(case_name: str) -> bool:
        return not patterns or any(pattern in case_name for pattern in patterns)

    link = Link()
    rows: list[BenchmarkRow] = []
    if cases := generate_cases(link.model.tasks, is_selected, np.random.default_rng()):
        rows += benchmark_serving(link, cases, duration_s)
    if is_selected("channel"):
        from semlink.benchmark.channel import benchmark_channel

        rows += benchmark_channel()
    if not rows:
        raise InputError(
            f'no case matches --case {", ".join(patterns)}: try a task, a size such as "32 px", or channel'
        )
    print_report(rows, as_json, "\n".join(map(_describe_row, rows)))


def _describe_row(row: BenchmarkRow) -> str:
    text = (
        f"{row['case']:<36}{row['ours']:9.4g} {row['unit']:<10}  "
        f"{row['peer']:>8} {row['theirs']:9.4g}  {row['speedup']:5.1f}×"
    )
    if "p99_ms" in row:
        text += f"  p99 {row['p99_ms']:.4g} against {row['peer_p99_ms']:.4g}, kernels {row['kernels_ms']:.4g}"
    return text
