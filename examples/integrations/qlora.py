"""QLoRA under ZeRO-3: the 4-bit weights are sharded, and so is the state of an 8-bit optimizer."""

import bitsandbytes
import peft
import tiny
import transformers

import autopar

base = tiny.model()  # yours would be a name or a folder
four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.LlamaForCausalLM.from_pretrained(
    None, config=base.config, state_dict=base.state_dict(), quantization_config=four_bits, device_map="cpu"
)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()

model = autopar.compile(model, autopar.Strategy(zero=3))
optimizer = bitsandbytes.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=0.03)
tiny.report(tiny.train(model, optimizer, tiny.own_batches()))
if tiny.rank() == 0:
    print(*autopar.explain(model).quantised)
