"""Prints the time model's error on published measurements, or fits its constants afresh."""

import click
from calibration import load_rows
from calibration.fit import FREE, fit
from calibration.report import compare, format_table

HEADINGS = {"check": "Held out", "fit": "Used for fitting", "supply": "Supplying a constant"}


@click.command(help=__doc__)
@click.option("--fit", "refit", is_flag=True, help="Print the constants that suit the odd rows best.")
def main(refit: bool) -> None:
    rows = load_rows()
    if refit:
        chips = fit(rows)
        for name, archs in FREE:
            click.echo(
                f"{'/'.join(arch.name for arch in archs):8} {name} = {getattr(chips[archs[0]], name):.3g}"
            )
        return
    for use, heading in HEADINGS.items():
        click.echo(f"### {heading}\n\n{format_table(compare([row for row in rows if row.use == use]))}\n")


if __name__ == "__main__":
    main()
