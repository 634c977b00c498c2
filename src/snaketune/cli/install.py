"""Install llama.cpp, which makes and serves GGUF files, at the version that snaketune is tested with."""

import argparse

from snaketune.inference.llama_cpp import programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["llama.cpp"], help=f"into ${programs.VARIABLE}, or else ~/.cache/snaketune")


def main(options: argparse.Namespace) -> None:
    from snaketune.inference.llama_cpp import install

    install.everything()
    print("\n".join([*map(programs.program, programs.PROGRAMS), str(programs.converter())]))
