from .runtime.cli import main  # pyright: ignore[reportMissingImports]

main()
