"""What the benchmark tests share. They run on the CPU at tiny sizes."""

from bench.comparison import Options, make_empty_result

OPTIONS = Options(baselines=("eager",), device="cpu")


def run_job(job):
    job.warm_up(lambda gib: None)
    return job.measure()


def make_result(**overrides):
    times = {"tileweld": 100, "eager": 300, "compile": 120, "Liger": 150, "QuACK": 90}
    fields = {"microseconds": times, "extra_peak_mib": {"tileweld": 50, "compile": 40, "Liger": 60}}
    fields |= {"min_bytes": 9e7, "flops": 0, "peak_gb_s": 1000, "peak_tflop_s": 100}
    return make_empty_result("case", "forward", {}) | fields | overrides
