"""Install llama.cpp, which makes and serves GGUF files, at the version that snaketune is tested with."""

import argparse

from snaketune.gguf import tools


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["llama.cpp"], help=f"into ${tools.VARIABLE}, or else ~/.cache/snaketune")


def main(options: argparse.Namespace) -> None:
    from snaketune.gguf import install

    install.everything()
    print("\n".join([*map(tools.program, tools.PROGRAMS), str(tools.converter())]))
