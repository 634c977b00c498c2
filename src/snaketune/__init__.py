"""The build system for fine-tuned language models."""
