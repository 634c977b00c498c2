"""llama.cpp: finding and installing its programs, and GGUF files behind its server."""
