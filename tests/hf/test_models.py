"""What scripts do with a Hugging Face model besides the plain loop."""

import peft
import pytest
import torch
import transformers as hf

import autopar
from autopar.ir import calls, collective_of, ops
from tests import models, oracle, ranks


def lora():
    return peft.get_peft_model(models.llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


@pytest.mark.slow
@ranks.on_ranks(2)
def test_lora_equals_ddp_and_frozen_weights_get_no_gradient_traffic(rank):
    def script(model, module, rank):
        return oracle.train(model, models.tokens, rank, oracle.adamw)

    model = oracle.assert_equals_ddp(rank, lora, script, [dict(zero=1), dict(zero=3)])
    graphs = oracle.engine_of(model).latest.graphs()
    collectives = [collective_of(node) for graph in graphs for node in calls(graph, ops.start)]
    reduced = {name for c in collectives if c.reduces for name in c.names}
    assert reduced == {name for name, _ in model.named_parameters() if "lora_" in name}
    assert all(parameter.grad is None for parameter in model.parameters())


@ranks.on_ranks(2)
def test_lora_on_a_meta_model_starts_as_the_identity(rank):
    with torch.device("meta"):
        model = lora()
    state = oracle.whole_state(autopar.compile(model, dict(zero=3)))
    for kind, zero in (("lora_A", False), ("lora_B", True), ("base_layer", False)):
        assert {not tensor.any() for name, tensor in state.items() if kind in name} == {zero}


@pytest.mark.slow
@ranks.on_ranks(2)
def test_generate_and_save_pretrained_work_inside_unsharded(rank, tmp_path):
    for make in (models.gpt2, models.llama):
        _, state = oracle.train_plain(make, models.tokens, 2, steps=2)
        plain = make()
        plain.load_state_dict(state)
        torch.manual_seed(rank)
        model = autopar.compile(make(), dict(zero=3))
        assert model.config.use_cache
        oracle.train(model, models.tokens, rank, steps=2)

        prompt = models.tokens(9, rank, 1, 3 + rank)["input_ids"]
        options = dict(min_new_tokens=2 + 5 * rank, max_new_tokens=2 + 5 * rank, do_sample=False, pad_token_id=0)
        folder = tmp_path / make.__name__
        with autopar.unsharded(model):
            assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
            if rank == 0:
                model.save_pretrained(folder)
                oracle.assert_close(hf.AutoModelForCausalLM.from_pretrained(folder).state_dict(), state)
        with pytest.raises(autopar.UsageError, match=r"autopar\.unsharded"):
            model.save_pretrained(tmp_path / "sharded")
        assert not list(tmp_path.glob("sharded/*.safetensors"))
        batch = models.tokens(2, rank)
        oracle.assert_close(model(**batch).loss, plain(**batch).loss)
