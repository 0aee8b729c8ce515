"""Times every function and module on a seeded sample of shapes, dtypes and layouts, and prints the worst cases."""

import argparse
import functools
import re

from bench import command, report, tables
from bench.measure import OperatorJob, make_operator_jobs
from bench.sweep import cases, summary
from bench.targets import Result, was_timed

PAGE = report.PageTemplate(
    "Random shapes", "python -m bench.sweep", lambda results: [*tables.LEGEND, *summary.format_summary(results)]
)
_MAX_PRINTED_CASES = 15


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)\s*(?:/|of)\s*(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with 1 <= I <= N, such as 2/3, got {text!r}")
    return int(match[1]), int(match[2])


def _make_selected_jobs(arguments: argparse.Namespace, completed_keys: set[report.ResultKey]) -> list[OperatorJob]:
    all_cases = cases.get_scaling_cases() if arguments.scaling else cases.sample_cases(arguments.seed, arguments.cases)
    jobs = make_operator_jobs(all_cases, command.get_options(arguments), round_count=7, sample_us=1500)
    part_number, part_count = arguments.part
    jobs = command.filter_jobs(jobs[part_number - 1 :: part_count], arguments)
    return [job for job in jobs if not completed_keys.issuperset(command.get_result_keys([job]))]


def main() -> int:
    parser = command.make_parser(PAGE.command, __doc__)
    add = parser.add_argument
    add("--cases", type=command.parse_positive_int, default=120, metavar="N", help="sample size (default: 120)")
    add("--seed", type=int, default=0, help="cases of other seeds are removed from the result files")
    add("--part", type=_parse_part, default=(1, 1), metavar="I/N", help="run every Nth case, starting with the Ith")
    add("--resume", action="store_true", help="skip the cases that the result files already have")
    add("--scaling", action="store_true", help="run the fixed scaling series instead of a random sample")
    parser.set_defaults(compile_timeout=60)
    arguments = command.parse_arguments(parser)
    store = report.ResultStore(arguments.out or report.get_default_stem("-sweep"), report.get_environment(), PAGE)
    if not arguments.scaling:
        groups = (cases.SCALING_GROUP, f"seed {arguments.seed}")
        store.results = {key: result for key, result in store.results.items() if result["group"] in groups}
    completed_keys = {key for key, result in store.results.items() if arguments.resume and was_timed(result)}

    def save_result(result: Result) -> None:
        result["targets"] = summary.get_targets(result) if was_timed(result) else {}
        store.save_result(result)

    make_jobs = functools.partial(_make_selected_jobs, arguments, completed_keys)
    exit_code = command.run_benchmark(make_jobs, arguments, save_result, tables.format_result)
    print(*summary.format_summary(list(store.results.values()), _MAX_PRINTED_CASES), sep="\n")
    return exit_code
