"""Times each operator against its baselines, on the shapes that have performance targets."""

import argparse
import functools

from bench import command, report, tables
from bench.cases import get_all_cases
from bench.measure import OperatorJob, make_operator_jobs

PAGE = report.PageTemplate(
    "Operators", "python -m bench", lambda results: [*tables.LEGEND, "", *tables.format_results(results)]
)


def _make_all_jobs(arguments: argparse.Namespace) -> list[OperatorJob]:
    return make_operator_jobs(get_all_cases(arguments.max_autotune), command.get_options(arguments))


def _make_selected_jobs(arguments: argparse.Namespace) -> list[OperatorJob]:
    return command.filter_jobs(_make_all_jobs(arguments), arguments)


def main() -> int:
    parser = command.make_parser(PAGE.command, __doc__)
    parser.add_argument("--max-autotune", action="store_true", help="also time that mode of torch.compile on the MLPs")
    arguments = command.parse_arguments(parser)
    store = report.ResultStore(arguments.out or report.get_default_stem(), report.get_environment(), PAGE)
    save_result = functools.partial(store.save_result, key_order=command.get_result_keys(_make_all_jobs(arguments)))
    make_jobs = functools.partial(_make_selected_jobs, arguments)
    return command.run_benchmark(make_jobs, arguments, save_result, tables.format_result)
