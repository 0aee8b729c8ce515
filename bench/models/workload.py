"""A model's benchmark case, and the step that each implementation runs for it."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileweld as tw
from bench.models.architectures import Architecture, add_lora
from bench.models.compiled import compile_head_with_loss, compile_layers, make_static_cache_generate
from bench.targets import PER_LAYER, Targets

TRAINING, INFERENCE, GENERATE = "forward+backward", "inference", "generate"
COMPILED, CUDA_GRAPH, FIRST_STEP = "patched and compiled", "CUDA graph", "first step, caches cold"
_FORCED_SCORE = 1e4  # finite, so that sampling gets a probability of 1 and not NaN
_NON_CUDNN_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

type Step = Callable[..., Any]


@dataclass(frozen=True)
class ModelWorkload:
    architecture: Architecture
    pass_name: str
    batch_size: int
    length: int  # tokens, new tokens, or image height and width
    targets: Targets
    eager_peak_gib: float  # approximate extra peak memory
    baselines: tuple[str, ...] = ("compile", PER_LAYER, "eager")
    keep_logits: bool = True
    lora: bool = False
    float32_adapters: bool = False
    min_length: int = 0  # if set, every timed step has a new length between this and `length`
    cudnn_baselines: bool = True  # False disables the baselines' cuDNN attention, which is slow at a new shape
    autocast: bool = False
    prompt_length: int = 128  # of `generate`
    top_p: float | None = None  # if set, `generate` samples
    variant: str = ""
    headline: bool = True  # whether the README's plot shows it

    @property
    def name(self) -> str:
        is_decoder_loss = self.architecture.kind == "decoder" and self.pass_name == TRAINING
        logits = is_decoder_loss and ("default patch" if self.keep_logits else "no logits")
        lora = self.lora and ("float32 LoRA" if self.float32_adapters else "LoRA")
        notes = [lora, self.autocast and "autocast", self.variant, logits, self.min_length and "new length every step"]
        notes += [not self.cudnn_baselines and "baselines without cuDNN attention", self.top_p and "top-p"]
        lengths = f"{self.min_length}–{self.length}" if self.min_length else self.length
        return ", ".join([f"{self.architecture.name} {self.batch_size}×{lengths}", *filter(None, notes)])

    def build_model(self, device: str, shallow: bool = False) -> Module:
        torch.manual_seed(0)
        model = self.architecture.build_model(device, torch.float32 if self.autocast else torch.bfloat16, shallow)
        return (add_lora(model, self.float32_adapters) if self.lora else model).train(self.pass_name == TRAINING)

    def is_compiled(self, name: str) -> bool:
        return name in ("compile", PER_LAYER) or (name == "tileweld" and self.variant == COMPILED)

    def make_step(self, name: str, original: Module, backend: Any = "inductor") -> Step:
        """Return the step of implementation `name`, on a copy of `original` that shares its weights."""
        shared_tensors = {id(tensor): tensor for tensor in (*original.parameters(), *original.buffers())}
        model: Any = copy.deepcopy(original, shared_tensors)
        liger_context = _apply_liger(model) if name == "Liger" else contextlib.nullcontext
        if name == "tileweld":
            tw.patch(model, keep_logits=self.keep_logits)
        # With dynamic=None, another case that ran in this process could make a fixed shape dynamic.
        compile_options = {"backend": backend, "dynamic": bool(self.min_length)}
        if name == PER_LAYER:
            compile_layers(model, self.architecture.layer_class_name, **compile_options)
        elif self.is_compiled(name) and self.variant == CUDA_GRAPH:
            model = torch.compile(model, mode="reduce-overhead", dynamic=False)
        elif self.is_compiled(name) and self.pass_name != GENERATE:
            model = torch.compile(model, **compile_options)
        inputs, labels = self._make_inputs(original)
        if self.pass_name == TRAINING:
            compute_loss = self._make_loss_function(name, model, compile_options)
            run_model = self._make_training_step(model, compute_loss, inputs, labels)
        elif self.pass_name == GENERATE:
            run_model = self._make_generate_step(name, model, inputs)
        else:
            run_model = self._make_inference_step(name, model, inputs)
        disable_cudnn = not self.cudnn_baselines and name != "tileweld"
        attention_context = (
            functools.partial(sdpa_kernel, _NON_CUDNN_BACKENDS) if disable_cudnn else contextlib.nullcontext
        )

        def run_step(**options: Any) -> Any:
            with liger_context(), attention_context(), torch.set_grad_enabled(self.pass_name == TRAINING):
                return run_model(**options)

        return run_step

    def compute_outputs(self, step: Step) -> list[Tensor]:
        """Return the tensors to compare with eager's. A random model's loss is a weak check without the gradients."""
        if self.pass_name == TRAINING:
            loss, grads = step()
            return [loss, torch.cat([grad.flatten() for grad in grads])]
        if self.pass_name == INFERENCE:
            return [step()]
        # Rounding would make greedy decoding diverge, so every implementation is forced to emit the same tokens.
        processors = [lambda tokens, scores: scores.index_fill(1, tokens[0, -self.prompt_length, None], _FORCED_SCORE)]
        output = step(logits_processor=processors, output_logits=True, return_dict_in_generate=True)
        return [torch.stack(output.logits)]

    def _make_inputs(self, model: Any) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        weight = next(model.parameters())
        if self.architecture.kind == "vision":
            images = weight.new_empty(self.batch_size, self.length, self.length, 3).normal_().permute(0, 3, 1, 2)
            return images, torch.randint(model.num_classes, (self.batch_size,), device=weight.device)
        shape = self.batch_size, self.prompt_length if self.pass_name == GENERATE else self.length
        tokens = torch.randint(model.config.vocab_size, shape, device=weight.device)
        return tokens, tokens

    def _make_loss_function(self, name: str, model: Module, compile_options: dict[str, Any]) -> Step:
        if self.architecture.kind == "vision":
            return lambda images, labels: F.cross_entropy(model(images).float(), labels)
        if name == PER_LAYER:
            return compile_head_with_loss(_unwrap_peft(model), **compile_options)
        return lambda tokens, labels: model(input_ids=tokens, labels=labels, use_cache=False).loss

    def _make_training_step(self, model: Module, compute_loss: Step, inputs: Tensor, labels: Tensor) -> Step:
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def run_step(length: int | None = None) -> tuple[Tensor, list[Any]]:
            batch = [tensor[:, :length].contiguous() if length else tensor for tensor in (inputs, labels)]
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.autocast):
                loss = compute_loss(*batch)
            try:
                loss.backward()
                return loss.detach(), [parameter.grad for parameter in trainable_parameters]
            finally:  # the parameters are shared, so a baseline that fails must leave no gradients
                for parameter in trainable_parameters:
                    parameter.grad = None

        return run_step

    def _make_inference_step(self, name: str, model: Module, tokens: Tensor) -> Step:
        mask = None
        if self.variant == CUDA_GRAPH:
            # During capture transformers would build a mask, and so run an attention kernel that was never warmed up.
            mask = tokens.new_ones(self.batch_size, 1, self.length, self.length).bool()
        elif name == "compile":
            # Without a padding mask, tracing builds one with stride 0 along the keys, which fused SDPA kernels reject.
            mask = torch.ones_like(tokens)

        def run_step(length: int | None = None) -> Tensor:
            input_ids = tokens[:, :length].contiguous() if length else tokens
            return model(input_ids=input_ids, attention_mask=mask).last_hidden_state

        return run_step

    def _make_generate_step(self, name: str, model: Any, tokens: Tensor) -> Step:
        lengths = {"min_new_tokens": self.length, "max_new_tokens": self.length}
        mask = torch.ones_like(tokens)
        generate = (
            make_static_cache_generate(model, self.prompt_length + self.length) if name == "compile" else model.generate
        )
        sampling = {"do_sample": True, "top_p": self.top_p} if self.top_p else {"do_sample": False}
        return functools.partial(generate, tokens, attention_mask=mask, pad_token_id=0, **sampling, **lengths)


def count_step_bytes(model: Any) -> int:
    """Return the bytes of the weights that a decode step reads: all but embedding tables that are not also the head."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return sum(weight.nbytes for weight in set(model.parameters()) - (tables - {model.lm_head.weight}))


def _unwrap_peft(model: Any) -> Module:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _apply_liger(model: Any) -> Callable[[], Any]:
    """Patch `model` with Liger. Its process-wide patches are undone, and apply only inside the returned context."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    original_globals = dict(vars(modeling_llama))
    try:
        apply_liger_kernel_to_llama(model=_unwrap_peft(model))
        patched_globals = {
            name: value for name, value in vars(modeling_llama).items() if value is not original_globals[name]
        }
    finally:
        vars(modeling_llama).update(original_globals)
    return functools.partial(mock.patch.multiple, modeling_llama, **patched_globals)
