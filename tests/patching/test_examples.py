import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patching.models import BATCH, LENGTH, build_model

ROOT = Path(__file__).parents[2]


def _run_module(*command, **environment):
    return subprocess.check_output([sys.executable, "-m", *command], cwd=ROOT, env=os.environ | environment, text=True)


@pytest.mark.cpu
def test_fine_tune_example_saves_a_standard_checkpoint(tmp_path):
    import transformers

    # The interpreter is too slow for a pretrained model.
    output = _run_module(
        "examples.fine_tune", str(tmp_path), "--steps=2", "--batch=1", "--length=16", TRITON_INTERPRET="0"
    )
    assert "without logits" in output
    assert "train_loss" in output
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["GPT2LMHeadModel"]


@pytest.mark.cpu
def test_fsdp2_example_reduces_loss():
    launch = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = _run_module(
        *launch, "-m", "examples.fsdp2", "--steps=3", "--width=64", "--length=64", GLOO_SOCKET_IFNAME="lo"
    )
    first_loss, _, last_loss = map(float, re.findall(r"loss (\d\S+)", output))
    assert last_loss < first_loss


@pytest.mark.gpu
def test_cuda_graph_example_matches_eager(tmp_path, capsys):
    from examples import cuda_graph

    build_model("bert", device="cpu").save_pretrained(tmp_path)
    cuda_graph.main([f"--model={tmp_path}", f"--batch={BATCH}", f"--length={LENGTH}"])
    output = capsys.readouterr().out
    assert "MLP + residual" in output
    assert float(output.split()[-1]) < 0.02  # attention may select another kernel during capture
