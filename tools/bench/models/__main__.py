import typer

from opkiln.tools.bench.models.command import main

if __name__ == "__main__":
    typer.run(main)
