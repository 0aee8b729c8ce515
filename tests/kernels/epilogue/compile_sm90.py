"""Compiles the op of every_kind.py into each kernel for sm_90, which also checks the shared memory limit."""

import torch

from tests.kernels.epilogue.every_kind import ALL_ARGUMENTS, SM90_CASES, make_gemm_plans, make_sm90_plans
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels.gemm.generic.config import GenericGemmConfig
from tileweld.runtime import compiler


def select_generic_config(configs):
    return [min(config for config in configs if type(config) is GenericGemmConfig)]


def main():
    device = ARCHITECTURES["sm_90"]
    plans = {name: make_sm90_plans(device, name)[0] for name in SM90_CASES}
    plans["generic"] = make_gemm_plans(device, (200, 264), 136, torch.bfloat16, ALL_ARGUMENTS, select_generic_config)[0]
    for name, plans_by_config in plans.items():
        (plan,) = plans_by_config.values()
        (gemm,) = [launch for launch in plan.launches if "constants" in launch.kernel.arg_names]
        constants = gemm.arguments[gemm.kernel.arg_names.index("constants")]
        assert getattr(constants, "swap_ab", False) == name.startswith("swap_ab"), name
        for launch in plan.launches:
            kernel = compiler.compile_launch(launch, device)
            print(name, kernel.name, compiler.get_resource_usage(kernel), flush=True)


if __name__ == "__main__":
    main()
