"""The model that the docs serve. Running this file fetches it, as the tests have no network."""

from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30

if __name__ == "__main__":
    snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])
