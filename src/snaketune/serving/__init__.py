"""The default server: OpenAI's chat completions over the encoder, weights and parser that evaluation uses."""
