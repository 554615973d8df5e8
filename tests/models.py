"""Tiny models with no dropout, and seeded batches for them."""

import torch
import transformers as hf

VOCABULARY = 67


def _llama_sizes(**more):
    sizes = dict(vocab_size=VOCABULARY, hidden_size=32, intermediate_size=50, num_hidden_layers=2)
    return sizes | dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=64) | more


def gpt2(**more):
    sizes = dict(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2, n_positions=64, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0) | more))


def llama(**more):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_llama_sizes(**more)))


def mixtral(**more):
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_llama_sizes(num_local_experts=4, intermediate_size=48, **more)))


def _encoder_sizes():
    sizes = dict(hidden_size=32, intermediate_size=50, num_hidden_layers=2, num_attention_heads=2)
    return sizes | dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=64, **_encoder_sizes()))


def t5():
    sizes = dict(vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=50, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=5, **_encoder_sizes()))


def seeded(step, rank):
    return torch.Generator().manual_seed(1000 * step + rank)


def tokens(step, rank, rows=2, length=8):
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=seeded(step, rank))
    return dict(input_ids=ids, labels=ids)


def padded_tokens(step, rank, rows=2, length=8):
    ids = tokens(step, rank, rows, length)["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, length - (step + rank) % 3 :] = 0
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def images(step, rank):
    generator = seeded(step, rank)
    return dict(
        pixel_values=torch.randn(2, 3, 8, 8, generator=generator), labels=torch.randint(5, (2,), generator=generator)
    )


def features(step, rank, rows=4, width=8):
    return dict(x=torch.randn(rows, width, generator=seeded(step, rank)))


MODELS = {
    "gpt2": (gpt2, tokens),
    "llama": (llama, padded_tokens),
    "bert": (bert, padded_tokens),
    "t5": (t5, padded_tokens),
    "vit": (vit, images),
    "mixtral": (mixtral, tokens),
}
