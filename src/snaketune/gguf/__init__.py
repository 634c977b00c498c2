"""llama.cpp: its programs and converter, GGUF files, and a server to measure them with."""
