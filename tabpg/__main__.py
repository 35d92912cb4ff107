"""`python -m tabpg` is the `tabpg` command."""

from tabpg.cli.main import main

if __name__ == "__main__":
    main()
