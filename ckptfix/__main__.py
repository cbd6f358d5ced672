import os
import sys

if __name__ == "__main__":
    # Python put the working folder first on the path. It may be a checkpoint, whose files must never be imported.
    if sys.path[0] in ("", os.getcwd()):  # noqa: PTH109 - pathlib is not imported yet.
        del sys.path[0]
    from ckptfix.cli import main

    main()
