from mlcrunch.cli import main

main(prog_name="mlcrunch")
