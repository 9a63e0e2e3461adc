"""The `tvai-mca` command."""

import importlib
import sys
from collections.abc import Sequence

from tvai_mca.cli.parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        module = importlib.import_module(f"tvai_mca.cli.{options.module}")
        return module.run(options) or 0
    except ModuleNotFoundError as error:
        return _fail(f"{error}. The commands need tvai-mca's `cli` extra: pip install '.[cli]'")
    except (OSError, ValueError, ImportError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130


def _fail(message: str) -> int:
    print("tvai-mca:", *message.split(), file=sys.stderr)
    return 1
