from lorakeet.cli import main

main(prog_name="lorakeet")
