"""Runs a command as one rank of a job, and prints its peak resident bytes on a line."""

import sys

from harness import measure

if __name__ == "__main__":
    # One write, or the ranks' lines would mix.
    sys.stdout.write(f"{measure(sys.argv[1:]).checked().peak_bytes}\n")
