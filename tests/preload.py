"""What the fork server imports once, so that a rank starts in a tenth of a second."""

import gc

import peft  # noqa: F401
import pytest  # noqa: F401
import torch
import torch._dynamo
from transformers import (  # noqa: F401
    BertForMaskedLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
    Trainer,
    ViTForImageClassification,
)

torch.set_num_threads(1)
gc.freeze()
