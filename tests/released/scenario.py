"""What the release was asked to do. The tests ask the same of today's code."""

from pathlib import Path

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
MODEL, SOURCE = "acme/llama-NVFP4", "acme/llama"

# In the order in which they ran, from examples/.
RUNS = {
    "validate": f"validate {MODEL} --source {SOURCE} --target vllm:h100 --delete-original --device cpu",
    "inspect": f"inspect {MODEL} --target vllm:h100:tp2",
    "check": f"check {MODEL} --device cpu",
    "fail": f"check {MODEL}@damaged --source {SOURCE} --device cpu",
    "incomplete": f"check {MODEL} --linear-kernel triton --device cpu",
    "kernels": "kernels --stages linear,mla --linear-kernel my_linear --mla-kernel my_mla --device cpu",
}

# One file of each kind that a fingerprint might count.
OTHER_FILES = {
    "README.md": b"# A model\n",
    "params.json": b"{}",
    "modeling_llama.py": b"",
    "chat_template.jinja": b"{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    "additional_chat_templates/plain.jinja": b"{% for m in messages %}{{ m.content }}\n{% endfor %}",
    "original/consolidated.00.pth": b"",
}


def push_models(hub):
    """The stand-in for the hub gives the same commits each time."""
    healthy = {file.name: file.read_bytes() for file in (CHECKPOINTS / "llama-ct").iterdir()} | OTHER_FILES
    hub.push(MODEL, healthy)
    hub.push(MODEL, healthy | {"model.safetensors": healthy["model.safetensors"][:-64] + b"\xff" * 64}, ref="damaged")
    hub.push(SOURCE, CHECKPOINTS / "llama-bf16")
