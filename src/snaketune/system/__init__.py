"""Files, locks, hashes, signals and processes: what every layer needs of the operating system."""
