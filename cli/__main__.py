from tokensan.cli.main import main

main(prog_name="tokensan")
