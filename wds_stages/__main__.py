"""`python -m wds_stages` is `wds-stages`."""

from .cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
