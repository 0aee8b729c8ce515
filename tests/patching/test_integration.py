"""Pretrained models, the Trainer, torch.compile and long training runs."""

import pytest
import torch
import torch.nn.functional as F

import tileweld as tw
from tests.cases import COMPILE_BACKEND
from tests.patching.compare import assert_close, assert_matches, build_model_pair, count_kernel_calls, run_step
from tests.patching.models import DEVICE, make_inputs


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("loader", "name", "operator"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2", "mlp"),
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "mlp"),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", "gated_mlp"),
    ],
)
def test_pretrained_models_match(loader, name, operator):
    """The interpreter takes a second per million weights, so only the first and last layers run kernels."""
    import transformers

    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    text = dict(transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt"))
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with torch.no_grad():
        expected = run_step(model, text)
        tw.patch(layers[0])
        tw.patch(layers[-1])
        with count_kernel_calls() as counts:
            assert_close(run_step(model, text), expected)
        assert counts[operator] == 2
        assert tw.patch(model).skipped == {}
        fallback_outputs = run_step(model.double(), text)
    assert_close({name: value.float() for name, value in fallback_outputs.items()}, expected)


@pytest.mark.cpu
@pytest.mark.parametrize("keep_logits", [True, False])
def test_trainer_matches_with_autocast_accumulation_and_checkpointing(keep_logits, tmp_path):
    import transformers

    # The samples have different numbers of labels, so a mean of means would be wrong.
    dataset = [{name: value[0] for name, value in make_inputs("llama", seed=seed).items()} for seed in range(4)]
    for index, sample in enumerate(dataset):
        sample["labels"][: 3 * index] = -100
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    options |= {"bf16": True, "use_cpu": True, "optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1}

    def train(model):
        initial_weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", disable_tqdm=True, **options)
        loss = transformers.Trainer(model, arguments, train_dataset=dataset).train().training_loss
        return loss, {name: parameter.detach() - initial_weights[name] for name, parameter in model.named_parameters()}

    patched, original = build_model_pair("llama", keep_logits=keep_logits)
    with count_kernel_calls() as counts:
        loss, updates = train(patched)
    expected_loss, expected_updates = train(original)
    assert (counts["cross_entropy" if keep_logits else "linear_cross_entropy"], counts["gated_mlp"]) == (4, 8)
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    assert_close(updates, expected_updates, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llama", COMPILE_BACKEND),
        *(
            pytest.param(family, "aot_eager", marks=pytest.mark.cpu)
            for family in ("gpt2", "bert", "gemma3", "timm_vit", "swin", "convnext", "encoder_layer", "sequential")
        ),
    ],
)
def test_patched_model_compiles_into_one_graph(family, backend):
    torch.compiler.reset()
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    patched, original = build_model_pair(family, dtype)
    patched.compile(fullgraph=True, backend=backend)
    with torch._inductor.config.patch(compile_threads=1):
        counts = assert_matches(patched, original, make_inputs(family, dtype), dtype)
    assert counts["mlp"] + counts["gated_mlp"]


@pytest.mark.cpu
def test_recorded_attentions_compile_into_one_graph():
    torch.compiler.reset()
    patched, original = build_model_pair("llama", attn_implementation="eager")
    arguments = make_inputs("llama") | {"output_attentions": True}
    expected = assert_matches(patched, original, arguments)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert assert_matches(patched, original, arguments) == expected


@pytest.mark.cpu
def test_loss_without_logits_compiles_with_dynamic_shapes():
    torch.compiler.reset()
    patched, original = build_model_pair("llama", keep_logits=False)
    patched.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (13, 11):
        ids = make_inputs("llama")["input_ids"][:, :length].contiguous()
        with count_kernel_calls() as counts, torch._dynamo.config.patch(error_on_recompile=True):
            loss = patched(input_ids=ids, labels=ids, use_cache=False).loss
        assert counts["linear_cross_entropy"] == 1
        torch.testing.assert_close(loss, original(input_ids=ids, labels=ids).loss)


def _compute_loss_curve(model, family, steps):
    """Train for `steps` steps, cycling through eight batches, and return the losses."""
    batches = [make_inputs(family, seed=seed) for seed in range(8)]
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4), []
    for index in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = model(**batches[index % 8])
        if torch.is_tensor(output):
            loss = F.cross_entropy(output.float(), torch.tensor([index % 8, (index + 3) % 8], device=DEVICE))
        else:
            loss = output.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "bert", "timm_vit"])
def test_loss_curve_matches_for_200_steps(family):
    patched, original = build_model_pair(family, keep_logits=family != "llama")
    actual, expected = (_compute_loss_curve(model, family, 200) for model in (patched, original))
    assert expected[-8:].mean() < 0.75 * expected[:8].mean()
    torch.testing.assert_close(actual.view(-1, 8).mean(1), expected.view(-1, 8).mean(1), rtol=0.02, atol=0.02)
    with count_kernel_calls() as counts:
        _compute_loss_curve(patched, family, 1)
    assert counts["mlp"] + counts["gated_mlp"] == 1
