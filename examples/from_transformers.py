"""A transformers script with only its import changed.  Usage: python examples/from_transformers.py [MODEL]"""

import sys

from qsample import AutoModelForCausalLM, AutoTokenizer, pipeline

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()

batch = tokenizer(["The capital of France is", "Once"], padding=True, return_tensors="pt").to(model.device)
output = model.generate(**batch, do_sample=False, max_new_tokens=24)
print(output.tolist())
print(ascii(tokenizer.batch_decode(output, skip_special_tokens=True)))

generator = pipeline("text-generation", model=model, tokenizer=tokenizer, do_sample=False, max_new_tokens=24)
print(ascii(generator(["The capital of France is", "Once"])))
print(ascii(generator([{"role": "user", "content": "Why is the sky blue?"}])))
