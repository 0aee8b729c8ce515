"""The chat example, on a pretrained model."""

import io

import pytest

from tests.generation.helpers import collect_fallback_reasons
from tileweld.dispatch.operator import Operator
from tileweld.dispatch.records import KernelCall, record_calls


@pytest.mark.cpu
def test_chat_replies_like_the_unpatched_model(monkeypatch, capsys):
    from examples import chat

    def run_chat():
        monkeypatch.setattr("sys.stdin", io.StringIO("Name the capital of France in one word.\nAnd of Italy?\n"))
        chat.main(["--max-new-tokens=3"])
        return capsys.readouterr().out

    # The interpreter would take minutes for this model's GEMMs.
    monkeypatch.setattr(Operator, "check_environment", lambda call: None if call.mutated_inputs else "it is too slow")
    with collect_fallback_reasons() as reasons, record_calls() as calls:
        replies = run_chat()
    monkeypatch.setattr(chat.tw, "patch", lambda model: None)
    assert reasons == []
    assert {call.name for call in calls if isinstance(call, KernelCall)} == {"decode_attention"}
    assert replies == run_chat()
    assert len(replies.split()) >= 2
