"""The `graft` command: this process becomes the program that came in the wheel."""

import os
import signal
import sys
from pathlib import Path

from graft._environment import offer_this_python


def main() -> None:
    offer_this_python()
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "graft", ["graft", *sys.argv[1:]])


if __name__ == "__main__":
    main()
