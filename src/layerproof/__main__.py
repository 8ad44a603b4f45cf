"""The `layerproof` command. A worker process imports its parent's script again, so imports wait for `main`."""


def main() -> None:
    from layerproof.cli import app

    app.main()


if __name__ == "__main__":
    main()
