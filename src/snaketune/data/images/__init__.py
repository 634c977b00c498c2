"""Images in rows. A message names each by the hash of its bytes, so equal images are one, wherever they lie."""
