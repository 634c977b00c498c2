"""The Hugging Face Hub as an input: pinned commits, downloads, and retries."""
