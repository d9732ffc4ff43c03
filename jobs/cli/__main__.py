"""`python -m jobs.cli`: the `devit` command of a checkout that Ray has uploaded."""

from jobs.cli import main

main()
