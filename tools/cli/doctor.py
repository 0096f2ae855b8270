"""`opkiln doctor`."""

import typer


def doctor() -> None:
    """Report what opkiln finds here, with the fix for what is missing."""
    from opkiln.tools.cli.diagnosis import diagnose

    items = list(diagnose())
    width = max(len(item.topic) for item in items)
    for item in items:
        print(f"{item.topic:{width}}  {item.found}")
        if item.fix:
            print(f"{'':{width}}  {'fix' if item.is_fatal else 'optional'}: {item.fix}")
    raise typer.Exit(any(item.is_fatal for item in items))
