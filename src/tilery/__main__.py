"""`python -m tilery`: the same as the `tilery` command."""

from tilery.cli import main

if __name__ == "__main__":
    main()
