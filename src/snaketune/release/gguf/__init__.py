"""A release's GGUF files and their Ollama Modelfile."""
