"""The command line: options in; text, JSON and an exit code out. It makes no decisions."""


def main() -> None:
    from ckptfix.cli.app import run

    run()
