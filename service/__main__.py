"""The command's entry point."""

import sys


def main() -> None:
    try:
        from engines.cpu.offline_cores import guard_onnxruntime  # here, so that Ctrl-C in an import gives no traceback

        guard_onnxruntime()
        from service.cli import main as cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
