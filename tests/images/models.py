"""Tiny seeded checkpoints with a vision tower, pictures to show them, and what transformers makes of the two."""

import base64
import io

import torch
import transformers
from PIL import Image, ImageDraw

from tests.checkpoints import ROOMY, SMALL, byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 4, "initializer_range": 0.15}
TEXT = SMALL | ROOMY | {"num_hidden_layers": 2}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
# Like the real ones, Gemma's takes strings or parts, and LLaVA's shows only parts, images first, and writes no BOS.
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def _with_tokens(names):
    plain = byte_tokenizer()
    plain.add_special_tokens({"extra_special_tokens": list(names.values())})
    own = {name: getattr(plain, name) for name in ("pad_token", "eos_token", "bos_token")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, add_bos_token=True, extra_special_tokens=names, **own
    )


def _gemma3():
    """Its window is shorter than an image, and so small beside the context that the native graph has a ring."""
    tokenizer, kinds = _with_tokens(GEMMA_TOKENS), ["sliding_attention", "full_attention"]
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in GEMMA_TOKENS.items()}
    text = TEXT | {"head_dim": 16, "sliding_window": 12, "layer_types": kinds}
    config = transformers.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=16, **ids)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, GEMMA_TEMPLATE, image_seq_length=16)


def _llava():
    tokenizer, tower = _with_tokens({"image_token": "<image>"}), TOWER | {"num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=tower | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return config, transformers.LlavaProcessor(images, tokenizer, 4, "default", LLAVA_TEMPLATE, "<image>", 1)


def save(name, folder):
    config, processor = {"gemma3": _gemma3, "llava": _llava}[name]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if parameter.ndim == 1 or "projector" in path:  # they start out neutral or small, which would hide a fault
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def drawn(shape="circle", colour="red", size=(96, 64)):
    image, (width, height) = Image.new("RGB", size, "white"), size
    radius, draw = min(size) // 3, ImageDraw.Draw(image)
    box = (width // 2 - radius, height // 2 - radius, width // 2 + radius, height // 2 + radius)
    (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=colour)
    draw.rectangle((0, 0, width // 8, height // 8), fill="black")  # so that a turn or a mirror shows
    return image


def user(*parts):
    """A user's message. Whatever is not a string is an image."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


class Reference:
    """transformers' own processor and model."""

    def __init__(self, folder, dtype=torch.float32):
        self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    def inputs(self, messages):
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(messages, **settings).to(self.model.dtype)

    def greedy(self, messages, count):
        """The prompt's ids, the greedy tokens, and their log-probabilities."""
        inputs = self.inputs(messages)
        settings = {"do_sample": False, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
        unspelt = range(len(self.processor.tokenizer), self.model.config.text_config.vocab_size)  # never sampled
        settings["suppress_tokens"] = list(unspelt) or None
        output, prompt = self.model.generate(**inputs, **settings), inputs["input_ids"][0].tolist()
        tokens = output.sequences[0, len(prompt) :].tolist()
        logprobs = [
            row[0].float().log_softmax(-1)[token].item() for row, token in zip(output.logits, tokens, strict=True)
        ]
        return prompt, tokens, logprobs


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def reused_and_encoded(llm, messages, params):
    """Run a conversation. Returns its completion, its tokens that were reused, and its tiles that were encoded."""
    (job,) = llm._runner.jobs(llm.chat_prompt(messages), params)
    with llm._runner.running([job]):
        done = job.result.result()
    return done, job.request.reused, sum(tile.embeddings is not None for tile in job.request.images.tiles)
