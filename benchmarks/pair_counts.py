"""Time one slice of a job the size of Baxter et al. (2016), beside Corrfunc and TreeCorr."""

import argparse
import time

from counting_jobs import PAPER, Slice, time_command, time_ours, timed, use_threads
from counting_peers import compare_with_peers

from clustercal.counting.workers import available_workers


def compare(data: Slice, quick: bool) -> None:
    """Print the CPU times of the counts and of the whole command, on one thread."""
    use_threads(1)
    peers = compare_with_peers(data, slow=not quick)
    commands = time_command(data.job)
    if slowest := peers.get("TreeCorr, default, patches"):
        ratios = ", ".join(f"{slowest / seconds:.0f}" for seconds in commands.values())
        print(f"  TreeCorr with patches / each of those: {ratios}")


def scale_threads(data: Slice) -> None:
    """Print the wall-clock gain from more threads, which needs an idle machine."""
    use_threads(1024)
    most, times = available_workers().threads, {}
    time_ours(data)
    for threads in sorted({min(2**k, most) for k in range(most.bit_length() + 1)}):
        use_threads(threads)
        times[threads] = timed(data.measure, time.perf_counter, runs=15)[0]
        print(f"  {threads} thread(s): {times[threads]:.3f} s, {times[1] / times[threads]:.2f}x")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="skip TreeCorr with patches")
    parser.add_argument("--scaling", action="store_true", help="time only our use of more cores")
    args = parser.parse_args()
    print(PAPER)
    data = Slice(PAPER)
    if not args.scaling:
        compare(data, args.quick)
    scale_threads(data)


if __name__ == "__main__":
    main()
