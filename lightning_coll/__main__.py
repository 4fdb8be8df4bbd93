"""``python -m lightning_coll`` is the ``lightning-coll`` command."""

from lightning_coll.cli.train import main

if __name__ == "__main__":
    main()
