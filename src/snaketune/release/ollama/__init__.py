"""Writes the Modelfile by which Ollama runs a GGUF file with the prompt and decoding that were measured."""
