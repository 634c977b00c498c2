"""All that is known of what earlier releases stored, and how it is brought forward. A file holds each step.

No stored result is rewritten: a stamp is part of a DVC output, and later stages hash the key in it. It is converted in
memory as it is read. What a step does write is one atomic write or rename, which may be lacking or be made again. So a
step can be killed at any point, two processes can take it at once, and a read-only workspace needs none.
"""
