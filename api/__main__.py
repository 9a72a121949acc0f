from .runtime.cli.main import main  # pyright: ignore[reportMissingImports]

main()
