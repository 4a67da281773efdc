"""`python -m misspec` is the `misspec` command."""

from misspec.cli import main

if __name__ == "__main__":
    main()
