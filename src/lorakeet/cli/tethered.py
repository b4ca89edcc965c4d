"""`lorakeet serve` as the child of a Python program. The arguments are the parent's process id, and then the flags."""

import os
import sys

from lorakeet.cli import main
from lorakeet.common.lifecycle import die_with_parent

if __name__ == "__main__":
    parent, *flags = sys.argv[1:]
    die_with_parent()
    if os.getppid() == int(parent):  # Otherwise it ended before the kernel was asked to watch it.
        main(["serve", *flags], prog_name="lorakeet")
