"""The fusion strategies of an MLP.

- `unfused`: the norm and each GEMM are separate launches.
- `norm_prologue`: the first GEMM applies the norm as it loads its A operand.
- `single_kernel`: one back-to-back GEMM kernel computes everything.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from tileweld.autotune.composite import CompositeTask
from tileweld.kernels.common.views import allocate_aligned
from tileweld.kernels.epilogue import make_activation_backward_epilogue, make_gated_epilogue, make_linear_epilogue
from tileweld.kernels.fused_mlp.back_to_back import BackToBackBackward, BackToBackForward
from tileweld.kernels.fused_mlp.problem import FusedMlpBackwardProblem, FusedMlpForwardProblem
from tileweld.kernels.gemm import GEMM_KERNELS, plan_gemm
from tileweld.kernels.norm import NormBackwardTask, NormForwardTask, RowNorm, backward, forward
from tileweld.planning.plan import Plan

_KERNELS = (*GEMM_KERNELS, forward.norm_forward_kernel, backward.norm_backward_kernel)


class FusedMlpForward(CompositeTask, FusedMlpForwardProblem):
    stored_name = "FusedMlpForward"

    def get_kernels(self) -> tuple[Any, ...]:
        return *_KERNELS, *self.to_task(BackToBackForward).get_kernels()

    def get_strategies(self) -> dict[str, Callable[[Plan], None]]:
        strategies: dict[str, Callable[[Plan], None]] = {"unfused": self.plan_unfused}
        m, k, hidden_size, *_ = self.get_buckets()
        # A prologue repeats the norm for every N tile, which pays off only in small GEMMs.
        if self.norm is not None and (m <= 256 or min(k, hidden_size) <= 512):
            strategies["norm_prologue"] = self.plan_norm_prologue
        if self.can_use_single_kernel() and not self.extra_n_segments and self.weight_up is None:
            strategies["single_kernel"] = self.plan_single_kernel
        return strategies

    def plan_unfused(self, plan: Plan) -> None:
        layer1_input = self.input
        if self.norm is not None:
            layer1_input = allocate_aligned((self.m, self.k), self.weight1.dtype)
            plan.add_task(NormForwardTask(self.input, self.norm, layer1_input))
        self._plan_gemms(plan, layer1_input, None)

    def plan_norm_prologue(self, plan: Plan) -> None:
        self._plan_gemms(plan, self.input, self.norm)

    def plan_single_kernel(self, plan: Plan) -> None:
        plan.add_task(self.to_task(BackToBackForward))

    def _plan_gemms(self, plan: Plan, input: Tensor, norm: RowNorm | None) -> None:
        dtype = self.weight1.dtype
        if self.weight_up is None:
            residual = self.residual if self.weight2 is None else None
            epilogue = make_linear_epilogue(
                self.activation, bias=self.bias1, residual=residual, preactivation=self.preactivation
            )
        else:
            epilogue = make_gated_epilogue(self.activation, gate_out=self.preactivation, up_out=self.up_out)
        hidden = self.out if self.weight2 is None else allocate_aligned((self.m, self.hidden_size), dtype)
        plan_gemm(
            plan,
            input,
            self.weight1,
            hidden,
            dtype,
            epilogue,
            norm=norm,
            extra_n_segments=self.extra_n_segments,
            b_up=self.weight_up,
        )
        if self.weight2 is not None:
            epilogue = make_linear_epilogue(bias=self.bias2, residual=self.residual)
            plan_gemm(plan, hidden, self.weight2, self.out, dtype, epilogue)


class FusedMlpBackward(CompositeTask, FusedMlpBackwardProblem):
    stored_name = "FusedMlpBackward"

    def get_kernels(self) -> tuple[Any, ...]:
        return *_KERNELS, *self.to_task(BackToBackBackward).get_kernels()

    def get_strategies(self) -> dict[str, Callable[[Plan], None]]:
        strategies: dict[str, Callable[[Plan], None]] = {"unfused": self.plan_unfused}
        if self.can_use_single_kernel():
            strategies["single_kernel"] = self.plan_single_kernel
        return strategies

    def plan_unfused(self, plan: Plan) -> None:
        if self.weight2 is None:
            self.plan_input_grad(plan, [(self.grad_output, self.weight1)])
            return
        assert self.preactivation_grad is not None
        preactivation = allocate_aligned((self.m, self.hidden_size), self.weight1.dtype)
        self.plan_layer1_forward(plan, None, preactivation)
        self.plan_preactivation_grad(plan, preactivation)
        self.plan_input_grad(plan, [(self.preactivation_grad, self.weight1)])

    def plan_single_kernel(self, plan: Plan) -> None:
        plan.add_task(self.to_task(BackToBackBackward))

    def plan_layer1_forward(self, plan: Plan, activation: str | None, out: Tensor) -> None:
        """Recompute the first layer into `out`, without overwriting the saved statistics."""
        FusedMlpForward(
            input=self.input,
            norm=self.norm and self.norm._replace(mean=None, rstd=None),
            weight1=self.weight1,
            bias1=self.bias1,
            activation=activation,
            weight2=None,
            tf32=self.tf32,
            out=out,
        ).add_to(plan)

    def plan_preactivation_grad(self, plan: Plan, preactivation: Tensor, bias1_grad: Tensor | None = None) -> None:
        """Add a GEMM whose epilogue applies the activation's derivative, recomputes `hidden` and sums `bias1_grad`."""
        assert self.weight2 is not None
        assert self.preactivation_grad is not None
        epilogue = make_activation_backward_epilogue(
            self.activation, preactivation=preactivation, activated=self.hidden
        )
        dtype = self.weight2.dtype
        plan_gemm(
            plan, self.grad_output, self.weight2.T, self.preactivation_grad, dtype, epilogue, column_sums=bias1_grad
        )

    def drop_layer2(self) -> Self:
        """Return the one-layer problem that remains after `plan_preactivation_grad`."""
        assert self.preactivation_grad is not None
        cleared: Any = dict.fromkeys(("bias1", "activation", "weight2", "preactivation_grad", "hidden"))
        return replace(self, grad_output=self.preactivation_grad, **cleared)

    def plan_input_grad(self, plan: Plan, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Backpropagate to the input and the norm's parameters, from (output gradient, weight) of each first layer."""
        dtype, gradients = self.weight1.dtype, (self.input_grad, self.norm_weight_grad, self.norm_bias_grad)
        if all(gradient is None for gradient in gradients):
            if self.norm is not None and self.normalized is not None:
                plan.add_task(NormForwardTask(self.input, self.norm._replace(mean=None, rstd=None), self.normalized))
            return
        (a, b), *extra_k_segments = [(grad, weight.T) for grad, weight in layers]
        if self.norm is None:
            assert self.input_grad is not None
            epilogue = make_linear_epilogue(residual=self.residual_grad)
            plan_gemm(plan, a, b, self.input_grad, dtype, epilogue, extra_k_segments=extra_k_segments)
        else:
            normalized_grad = allocate_aligned((self.m, self.k), dtype)
            plan_gemm(plan, a, b, normalized_grad, dtype, make_linear_epilogue(), extra_k_segments=extra_k_segments)
            plan.add_task(
                NormBackwardTask(
                    normalized_grad, self.input, self.norm, *gradients, self.residual_grad, self.normalized
                )
            )
