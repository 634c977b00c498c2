"""Makes a release's GGUF files, scores them under llama.cpp, and judges each by the gates."""
